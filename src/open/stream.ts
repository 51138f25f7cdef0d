import { explain, UsageError } from "../format/errors.ts";
import { LENGTH_BYTES, readHeader } from "../format/header_reader.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { wrongSize } from "../format/layout_check.ts";
import { checkOptions, mustBe } from "../format/options.ts";
import { Body } from "../io/web/body.ts";
import { readDistant } from "../io/web/distant.ts";
import type { TensorInfo } from "../listing/part.ts";
import { allocateFor } from "../listing/read.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";

/** A model that is arriving. Iterate over it once, to its end or until you break off, or close it. */
export interface StreamedModel extends AsyncIterable<[string, Tensor]>, Disposable {
  /** The header's `__metadata__`. */
  readonly metadata: Metadata;
  /** The tensors, in the order in which they will come. */
  readonly tensors: readonly TensorInfo[];
  /** Cancels the stream. */
  close(): void;
}

/**
 * Reads a header from a stream, and then gives each tensor as it arrives, in memory of its own. A stream that is cut off
 * or too long shows as an error at that point of the iteration.
 *
 * ```ts
 * import assert from "node:assert/strict";
 * import { serialize, Tensor } from "@tensorfile/tensorfile/core";
 *
 * const file = new Blob([serialize({ bias: new Tensor("F32", [2], new Float32Array([1, 2])) })]);
 * for await (const [name, { shape }] of await readStream(file.stream())) assert.deepEqual([name, shape], ["bias", [2]]);
 * ```
 */
export async function readStream(
  stream: ReadableStream<Uint8Array>,
  options: { readonly signal?: AbortSignal } = {},
): Promise<StreamedModel> {
  checkOptions("readStream()", options, { signal: true });
  if (typeof stream?.getReader !== "function") {
    const advice = "Pass response.body, blob.stream(), or Readable.toWeb(stream) for a Node stream.";
    throw mustBe("The stream", "a web ReadableStream", stream, advice);
  }
  const { signal } = options;
  const body = new Body(stream);
  let position = 0;
  let known = new Uint8Array();
  let closed = false;

  function close(): void {
    closed = true;
    signal?.removeEventListener("abort", close);
    body.cancel();
  }

  async function advance(reading: () => Promise<number>): Promise<void> {
    if (!signal?.aborted) position += await reading();
    signal?.throwIfAborted();
    if (closed) throw new UsageError("Cannot read a stream that was read to its end, broken off or disposed of.");
  }

  async function start(byteLength: number): Promise<Uint8Array> {
    const bytes = new Uint8Array(byteLength);
    bytes.set(known);
    await advance(() => body.read(bytes.subarray(position)));
    known = bytes.subarray(0, position);
    return known;
  }

  async function* arrivals(
    tensors: readonly Required<Omit<TensorInfo, "path">>[],
    end: number,
  ): AsyncGenerator<[string, Tensor]> {
    try {
      for (const { name, dtype, shape, byteOffset, byteLength } of tensors) {
        const bytes = allocateFor(name, byteLength);
        await advance(() => body.read(bytes));
        if (position < byteOffset + byteLength) throw wrongSize(end, position);
        yield [name, adopt(dtype, shape, bytes)];
      }
      await advance(() => body.drain());
      if (position > end) throw wrongSize(end, position);
    } catch (error) {
      throw explain("read the stream", error);
    } finally {
      close();
    }
  }

  signal?.addEventListener("abort", close);
  try {
    const { metadata, entries, fileByteLength } = await readDistant(
      { byteLength: Infinity, start },
      (file) => readHeader(file, { source: stream }),
      { firstBytes: LENGTH_BYTES },
    );
    const tensors = Array.from(
      entries.values(),
      ({ name, dtype, shape, byteOffset, byteLength }) => ({ name, dtype, shape, byteOffset, byteLength }),
    )
      .sort((a, b) => a.byteOffset - b.byteOffset || a.byteLength - b.byteLength);
    let iterator: AsyncGenerator<[string, Tensor]> | undefined;
    return {
      metadata,
      tensors,
      [Symbol.asyncIterator]() {
        if (iterator) throw new UsageError("A stream can be iterated over only once.");
        iterator = arrivals(tensors, fileByteLength);
        return iterator;
      },
      close,
      [Symbol.dispose]: close,
    };
  } catch (error) {
    close();
    throw explain("read the stream", error);
  }
}

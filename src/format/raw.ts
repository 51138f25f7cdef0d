// A file in memory as plain objects. Nothing here imports `Tensor` or a model, which bring the kernels and the engine.
import { tagOf } from "./dtype.ts";
import { explain } from "./errors.ts";
import { type Candidate, readHeader } from "./header_reader.ts";
import type { Metadata } from "./header_scanner.ts";
import { mustBe } from "./options.ts";
import { type Description, frozenShape } from "./shape.ts";

/** A tensor as it is stored. `save`, `serialize` and, field by field, `new Tensor` take it. */
export interface RawTensor extends Description {
  /** A view of its bytes, which need not be aligned for a typed array. */
  readonly data: Uint8Array<ArrayBuffer>;
}

/** What a file holds. */
export interface RawFile {
  /** The header's `__metadata__`. */
  readonly metadata: Metadata;
  /** In the order of the header. */
  readonly tensors: Map<string, RawTensor>;
}

/** What to call a file in memory in messages. */
export const BUFFER = { label: "the buffer" };

/** A view of a caller's file, and that as a reader takes it. */
export function fileIn(data: Uint8Array | DataView | ArrayBufferLike): { source: Uint8Array; file: Candidate } {
  if (!/^(Uint8(Clamped)?Array|DataView|(Shared)?ArrayBuffer)$/.test(tagOf(data) ?? "")) {
    const advice = typeof data === "string" ? "For a file, use open(path)." : "A Response or a Blob has arrayBuffer().";
    throw mustBe("The bytes of a file", "a Uint8Array or an ArrayBuffer", data, advice);
  }
  const source = ArrayBuffer.isView(data)
    ? new Uint8Array(data.buffer, data.byteOffset, data.byteLength)
    : new Uint8Array(data, 0, data.byteLength);
  return { source, file: { byteLength: source.length, start: (end) => source.subarray(0, end) } };
}

/** Makes the same checks as `deserialize`, and gives plain objects. They have no methods, which keeps a bundle small. */
export function deserializeRaw(data: Uint8Array | DataView | ArrayBufferLike): RawFile {
  const { source, file } = fileIn(data);
  const tensors = new Map<string, RawTensor>();
  try {
    const { metadata, entries } = readHeader(file, { source });
    for (const [name, { dtype, shape, byteOffset, byteLength }] of entries) {
      const data = source.subarray(byteOffset, byteOffset + byteLength) as Uint8Array<ArrayBuffer>;
      tensors.set(name, { dtype, shape: frozenShape(shape), data });
    }
    return { metadata, tensors };
  } catch (error) {
    throw explain("deserialize", error, BUFFER);
  }
}

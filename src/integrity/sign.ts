import type { KeyObject } from "node:crypto";
import { FILE_HOST } from "../files/host.ts";
import { destinationOf, type SaveOptions } from "../files/save.ts";
import { explain } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { type Layout, planLayout } from "../format/header_writer.ts";
import type { Reserve } from "../model/arrange.ts";
import { inputsOf, type LazyTensor, type Named } from "../model/inputs.ts";
import type { ModelSource } from "../model/model_source.ts";
import type { Destination, Sink } from "../model/sink.ts";
import { isSealKey } from "../model/stale.ts";
import { type Saved, writeInputs } from "../model/write.ts";
import type { Tensor } from "../tensor/tensor.ts";
import { digestOf, overlapsOf } from "./chunks.ts";
import { algorithmOf, keyOf, type Trust } from "./keys.ts";
import { chunkBytesFor, DIGEST_BYTES, type Seal, withSeal } from "./seal.ts";

/** Options of {@linkcode sign}. */
export interface SignOptions extends SaveOptions, Trust {}

const FIRST_METADATA = toMetadata([["format", "pt"]]);

/**
 * Saves tensors or a model with a signature in each file's metadata, in one pass: it hashes the very bytes that it
 * writes. An earlier signature is replaced. Other loaders open the result as before.
 *
 * ```ts ignore
 * await sign("signed.safetensors", open("model.safetensors"), { key: readKey("release.key") });
 * ```
 */
export async function sign(
  target: string | URL,
  tensors: ModelSource | Named<Tensor | LazyTensor>,
  options: SignOptions,
): Promise<Saved> {
  const key = keyOf(options ?? {}, "private"), set = crypto.randomUUID(), seals: Seal[] = [];
  if (key) algorithmOf(key);
  if (target instanceof WritableStream) throw new TypeError("A seal is written last, so it cannot go to a stream.");
  const reserve: Reserve = ({ metadata, header, byteLength }, index, count) => {
    const dataBytes = byteLength - header.length, chunkBytes = chunkBytesFor(dataBytes);
    const digests = new Uint8Array(DIGEST_BYTES * Math.ceil(dataBytes / chunkBytes));
    seals[index] = { chunkBytes, digests, membership: count > 1 ? { set, number: index + 1, count } : undefined };
    // Loaders refuse metadata that lacks `format`.
    return withSeal(Object.keys(metadata).length > 0 ? metadata : FIRST_METADATA, seals[index], { key });
  };
  try {
    const inputs = inputsOf(tensors), files = destinationOf(target, options);
    const destination: Destination = {
      ...files,
      open: (layouts, index) => sealing(files.open(layouts, index), layouts[index], { seal: seals[index], key }),
    };
    const saved = await writeInputs(destination, inputs, { ...options, host: FILE_HOST, reserve });
    return { ...saved, staleKeys: saved.staleKeys.filter((stale) => !isSealKey(stale)) };
  } catch (error) {
    throw explain("sign the tensors", error);
  }
}

/** Hashes what goes to `sink`, in whatever order, and writes the header last. */
function sealing(sink: Sink, layout: Layout, { seal, key }: { seal: Seal; key: KeyObject | undefined }): Sink {
  const dataOffset = layout.header.length, cut = { ...seal, dataBytes: layout.byteLength - dataOffset };
  const partial = new Map<number, { bytes: Uint8Array; filled: number }>();
  const hash = async (index: number, chunk: Uint8Array): Promise<void> =>
    seal.digests.set(await digestOf(chunk), index * DIGEST_BYTES);

  function* hashAll(data: Uint8Array, byteOffset: number): Generator<Promise<void>> {
    for (const { index, bytes, skip, chunkLength } of overlapsOf(data, byteOffset, cut)) {
      if (bytes.length === chunkLength) {
        yield hash(index, bytes);
        continue;
      }
      const chunk = partial.get(index) ?? { bytes: new Uint8Array(chunkLength), filled: 0 };
      partial.set(index, chunk);
      chunk.bytes.set(bytes, skip);
      if ((chunk.filled += bytes.length) < chunkLength) continue;
      partial.delete(index);
      yield hash(index, chunk.bytes);
    }
  }

  return {
    async write(bytes, byteOffset) {
      if (byteOffset < dataOffset) return;
      await Promise.all([...hashAll(bytes, byteOffset - dataOffset), sink.write(bytes, byteOffset)]);
    },
    async finish() {
      let end = 0;
      const tensors = layout.tensors.map(({ name, dtype, shape, byteLength }) => (
        { name, dtype, shape, byteLength, byteOffset: (end += byteLength) - byteLength }
      ));
      await sink.write(planLayout(layout.tensors, withSeal(layout.metadata, seal, { key, tensors })).header, 0);
      await sink.finish();
    },
  };
}

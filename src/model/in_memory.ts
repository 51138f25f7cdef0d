import { explain } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { checkWritable, planLayout } from "../format/header_writer.ts";
import { quote } from "../format/text.ts";
import { rawBytes, type Tensor } from "../tensor/tensor.ts";
import { runJobSync } from "./execution.ts";
import { PLAIN_HOST } from "./host.ts";
import { inputsOf, metadataOf, type Named, staleKeys, without } from "./inputs.ts";
import { Model } from "./model.ts";
import type { ModelSource } from "./model_source.ts";
import type { Store } from "./source.ts";

/** Options of {@linkcode serialize}. */
export interface SerializeOptions {
  /** Text to store in the header. For a model, it replaces the model's own. */
  readonly metadata?: Named<string>;
}

/** Checks the bytes of a safetensors file, and gives a model whose tensors are views of them. */
export function deserialize(data: Uint8Array | DataView | ArrayBufferLike): Model {
  const bytes = rawBytes("U8", data), label = "the buffer";
  const store: Store = {
    path: undefined,
    source: bytes,
    bytesOf: ({ byteOffset, byteLength }) => bytes.subarray(byteOffset, byteOffset + byteLength),
    close() {},
  };
  try {
    const { entries, metadata } = readHeader(
      { byteLength: bytes.length, start: (end) => bytes.subarray(0, end) },
      store,
    );
    return new Model({ label, metadata, tensors: entries, stores: [store], host: PLAIN_HOST, closed: false });
  } catch (error) {
    throw explain(`deserialize ${label}`, error);
  }
}

/** Makes the bytes of a safetensors file: the same ones as the reference makes of the same tensors. */
export function serialize(
  tensors: ModelSource | Named<Tensor>,
  options: SerializeOptions = {},
): Uint8Array<ArrayBuffer> {
  try {
    const inputs = inputsOf(tensors), metadata = metadataOf(options.metadata, inputs.metadata);
    checkWritable(inputs.items, metadata);
    const stale = staleKeys(inputs, metadata, () => [planLayout(inputs.items, metadata)]);
    const layout = planLayout(inputs.items, without(metadata, stale));
    const bytes = new Uint8Array(layout.byteLength);
    bytes.set(layout.header);
    let end = layout.header.length;
    const pieces = layout.tensors.map(({ name, content, byteLength }) => {
      if ("load" in content) throw new TypeError(`The tensor ${quote(name)} is lazy, which only save() takes.`);
      end += byteLength;
      return { supply: content, start: 0, byteLength, at: end - byteLength };
    });
    runJobSync({ kind: "fill", pieces }, bytes);
    return bytes;
  } catch (error) {
    throw explain("serialize the tensors", error);
  }
}

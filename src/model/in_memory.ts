import type { Entry } from "../format/entries.ts";
import { explain, UsageError } from "../format/errors.ts";
import { type Header, readHeader } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { detached } from "../tensor/read.ts";
import { rawBytes, type Tensor } from "../tensor/tensor.ts";
import { arrange, type LayoutOptions } from "./arrange.ts";
import { runJobSync } from "./execution.ts";
import { PLAIN_HOST } from "./host.ts";
import { inputsOf, type Named } from "./inputs.ts";
import { Model } from "./model.ts";
import { ModelSource } from "./model_source.ts";
import { catalogOf } from "./shards.ts";
import type { Store, Stored } from "./source.ts";

/** Options of {@linkcode serialize}. */
export type SerializeOptions = Pick<LayoutOptions, "metadata">;

class MemoryStore implements Store {
  readonly path = undefined;
  readonly source: Uint8Array;
  readonly header: Header<Store>;

  constructor(bytes: Uint8Array) {
    this.source = bytes;
    this.header = readHeader<Store>({ byteLength: bytes.length, start: (end) => bytes.subarray(0, end) }, this);
  }

  bytesOf({ byteOffset, byteLength }: Entry<Store>): Uint8Array {
    if (this.source.length < byteOffset + byteLength) throw detached();
    return new Uint8Array(this.source.buffer, this.source.byteOffset + byteOffset, byteLength);
  }

  close(): void {}
}

/** Checks the bytes of a safetensors file, and gives a model whose tensors are views of them. */
export function deserialize(data: Uint8Array | DataView | ArrayBufferLike): Model {
  const label = "the buffer";
  try {
    return new Model(catalogOf({ label }, [new MemoryStore(rawBytes("U8", data))], PLAIN_HOST));
  } catch (error) {
    throw explain(`deserialize ${label}`, error);
  }
}

/** A model of tensors that lie in no file. Each has a `source` or a `tensor` of its own. */
export function modelOfSources(label: string, tensors: readonly Omit<Stored, "store">[]): ModelSource {
  const store = new MemoryStore(serialize({})), metadata = toMetadata([]);
  const stored = new Map(tensors.map((tensor) => [tensor.name, { ...tensor, store }]));
  return new ModelSource(
    { label, metadata, tensors: stored, stores: [store], host: PLAIN_HOST, closed: false },
    stored,
  );
}

/** Makes the bytes of a safetensors file: the same ones as the reference makes of the same tensors. */
export function serialize(
  tensors: ModelSource | Named<Tensor>,
  options: SerializeOptions = {},
): Uint8Array<ArrayBuffer> {
  checkOptions("serialize()", options, { metadata: true });
  try {
    const [layout] = arrange(inputsOf(tensors), { metadata: options.metadata }).layouts;
    const bytes = new Uint8Array(layout.byteLength);
    bytes.set(layout.header);
    let end = layout.header.length;
    const pieces = layout.tensors.map(({ name, content, byteLength }) => {
      if ("load" in content) throw new UsageError(`The tensor ${quote(name)} is lazy, which only save() takes.`);
      end += byteLength;
      return { supply: content, start: 0, byteLength, at: end - byteLength };
    });
    runJobSync({ kind: "fill", pieces }, bytes);
    return bytes;
  } catch (error) {
    throw explain("serialize the tensors", error);
  }
}

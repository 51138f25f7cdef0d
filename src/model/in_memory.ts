import { fillSync } from "../engine/job.ts";
import type { Source } from "../engine/source.ts";
import { wholePiece } from "../engine/task.ts";
import { explain, UsageError } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { BUFFER, fileIn } from "../format/raw.ts";
import { quote } from "../format/text.ts";
import { detached } from "../tensor/read.ts";
import { arrange, type LayoutOptions } from "./arrange.ts";
import { inputsOf } from "./inputs.ts";
import { catalogOf, listWith, type Stored } from "./listing.ts";
import { Model } from "./model.ts";
import { ModelSource } from "./model_source.ts";
import type { Savable, TensorLike } from "./nested.ts";

/** Options of {@linkcode serialize}. */
export type SerializeOptions = Pick<LayoutOptions, "metadata">;

/** Checks the bytes of a safetensors file, and gives a model whose tensors are views of them. */
export function deserialize(data: Uint8Array | DataView | ArrayBufferLike): Model {
  const { source, file } = fileIn(data);
  const view = ({ byteOffset, byteLength }: Stored): Uint8Array => {
    if (source.length < byteOffset + byteLength) throw detached();
    return new Uint8Array(source.buffer, source.byteOffset + byteOffset, byteLength);
  };
  try {
    return new Model(catalogOf(BUFFER, [listWith(readHeader, file, { source, view })]));
  } catch (error) {
    throw explain("deserialize", error, BUFFER);
  }
}

/** A model of tensors that lie in `source`, or that each have a `tensor` of their own. */
export function modelOver(
  label: string,
  source: Source,
  tensors: Iterable<Omit<Stored, "listing" | "source">>,
): ModelSource {
  const entries = new Map<string, Stored>();
  const listing = { source, entries, metadata: toMetadata([]), dataOffset: 0 };
  for (const tensor of tensors) entries.set(tensor.name, { ...tensor, source, listing });
  return new ModelSource(catalogOf({ label }, [listing]), entries);
}

/** Makes the bytes of a safetensors file: the same ones as the reference makes of the same tensors. */
export function serialize<Given = never>(
  tensors: Savable<Given, TensorLike>,
  options: SerializeOptions = {},
): Uint8Array<ArrayBuffer> {
  checkOptions("serialize()", options, { metadata: true });
  try {
    const [layout] = arrange(inputsOf(tensors as Savable), { metadata: options.metadata }).layouts;
    const bytes = new Uint8Array(layout.byteLength);
    bytes.set(layout.header);
    let end = 0;
    const pieces = layout.tensors.map(({ name, content, byteLength }) => {
      if ("load" in content) throw new UsageError(`The tensor ${quote(name)} is lazy, which only save() takes.`);
      end += byteLength;
      return wholePiece(content, end - byteLength);
    });
    fillSync(pieces, bytes.subarray(layout.header.length));
    return bytes;
  } catch (error) {
    throw explain("serialize the tensors", error);
  }
}

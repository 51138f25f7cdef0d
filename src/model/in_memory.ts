import type { Source } from "../engine/source.ts";
import { explain } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { BUFFER, fileIn } from "../format/raw.ts";
import { joinListings, listWith } from "../listing/listing.ts";
import type { Stored } from "../listing/part.ts";
import { detached } from "../tensor/read.ts";
import { catalogOf } from "./catalog.ts";
import { ownFiles } from "./files.ts";
import { Model } from "./model.ts";
import { ModelSource } from "./model_source.ts";

/** Checks the bytes of a safetensors file, and gives a model whose tensors are views of them. */
export function deserialize(data: Uint8Array | DataView | ArrayBufferLike): Model {
  const { source, file } = fileIn(data);
  const view = ({ byteOffset, byteLength }: Stored): Uint8Array => {
    if (source.length < byteOffset + byteLength) throw detached();
    return new Uint8Array(source.buffer, source.byteOffset + byteOffset, byteLength);
  };
  try {
    const listings = [listWith(readHeader, file, { source, view })];
    return new Model(catalogOf({ label: BUFFER.label, ...joinListings(listings), files: ownFiles(listings) }));
  } catch (error) {
    throw explain("deserialize", error, BUFFER);
  }
}

/** A model without a file. Each tensor is a range of `source`, or has its bytes in its own `tensor`. */
export function modelOver(
  label: string,
  source: Source,
  tensors: Iterable<Omit<Stored, "listing" | "source">>,
): ModelSource {
  const entries = new Map<string, Stored>();
  const listing = { source, entries, metadata: toMetadata([]), dataOffset: 0 };
  for (const tensor of tensors) entries.set(tensor.name, { ...tensor, source, listing });
  return new ModelSource(catalogOf({ label, ...joinListings([listing]), files: ownFiles([listing]) }), entries);
}

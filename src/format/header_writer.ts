import { DTYPES } from "./dtype.ts";
import { Fault, UsageError } from "./errors.ts";
import { LENGTH_BYTES, MAX_HEADER_BYTES } from "./header_reader.ts";
import { type Metadata, METADATA_KEY } from "./header_scanner.ts";
import type { Description } from "./shape.ts";
import { compareUtf8, quote, TextBuilder } from "./text.ts";

/** A tensor that is to be written. */
export interface Declared extends Description {
  readonly name: string;
  readonly byteLength: number;
}

/** Where everything goes in one file. */
export interface Layout<T extends Declared = Declared> {
  /** The length field, the JSON and its padding. */
  readonly header: Uint8Array;
  /** The tensors, which follow the header in this order with no gaps. */
  readonly tensors: readonly T[];
  readonly metadata: Metadata;
  readonly byteLength: number;
}

const ROOMY_ENTRY_BYTES = 256;
const RANK = new Map(DTYPES.map((dtype, rank) => [dtype, rank]));

/** Refuses names and metadata that a reader would refuse or misread. Throws a `Fault`. */
export function checkWritable(tensors: readonly Declared[], metadata: Metadata, { areDistinct = false } = {}): void {
  const names = areDistinct ? undefined : new Set<string>();
  for (const { name } of tensors) {
    if (typeof name !== "string") throw new UsageError(`A tensor's name must be a string, not ${typeof name}.`);
    if (name === METADATA_KEY || !name.isWellFormed()) {
      const reason = name === METADATA_KEY ? "is reserved for metadata" : "holds half of a surrogate pair";
      throw new Fault("invalid-header", `the name ${quote(name)} ${reason}. Rename the tensor.`, name);
    }
    if (names?.has(name)) throw new Fault("duplicate-name", `two tensors are named ${quote(name)}. Rename one.`, name);
    names?.add(name);
  }
  for (const [key, value] of Object.entries(metadata)) {
    if (typeof value !== "string" || !value.isWellFormed() || !key.isWellFormed()) {
      throw new Fault("invalid-metadata", `the metadata ${quote(key)} must be a string of whole Unicode characters.`);
    }
  }
}

/** `tensors` in the order of the reference. Wider dtypes come first, which keeps each aligned without padding. */
export function inFileOrder<T extends Declared>(tensors: readonly T[]): T[] {
  return tensors.toSorted((a, b) =>
    a.dtype === b.dtype ? compareUtf8(a.name, b.name) : RANK.get(b.dtype)! - RANK.get(a.dtype)!
  );
}

/** How a header's JSON starts: with its metadata, sorted by key, if it has any. */
export function startOfHeader(metadata: Metadata): string {
  const pairs = Object.keys(metadata).sort(compareUtf8).map((key) =>
    `${JSON.stringify(key)}:${JSON.stringify(metadata[key])}`
  );
  return pairs.length > 0 ? `{"${METADATA_KEY}":{${pairs}}` : "{";
}

/** Lays a file out byte for byte as the reference does. `tensors` are in its order. Throws a `Fault`. */
export function planLayout<T extends Declared>(tensors: readonly T[], metadata: Metadata): Layout<T> {
  const json = new TextBuilder(Math.min(MAX_HEADER_BYTES, tensors.length * ROOMY_ENTRY_BYTES));
  const start = startOfHeader(metadata);
  let comma = start.length > 1 ? "," : "";
  let end = 0;
  let last: Declared | undefined;
  let form = "";
  json.add(" ".repeat(LENGTH_BYTES) + start);
  for (const tensor of tensors) {
    const { name, dtype, shape, byteLength } = tensor;
    if (dtype !== last?.dtype || shape !== last.shape) {
      form = `:{"dtype":"${dtype}","shape":[${shape}],"data_offsets":[`;
    }
    json.add(`${comma}${JSON.stringify(name)}${form}${end},${end + byteLength}]}`);
    end += byteLength;
    comma = ",";
    last = tensor;
  }
  json.add("}".padEnd(8));

  const { bytes } = json;
  const header = bytes.subarray(0, bytes.length - bytes.length % 8);
  const length = header.length - LENGTH_BYTES;
  if (length > MAX_HEADER_BYTES) {
    throw new Fault(
      "header-too-large",
      `its header would take ${length} bytes, and the format allows ${MAX_HEADER_BYTES}. ` +
        "Save it in shards, or with less metadata.",
    );
  }
  new DataView(header.buffer).setBigUint64(0, BigInt(length), true);
  const byteLength = header.length + end;
  if (!Number.isSafeInteger(byteLength)) throw new Fault("invalid-layout", "it would take more than 2^53 bytes.");
  return { header, tensors, metadata, byteLength };
}

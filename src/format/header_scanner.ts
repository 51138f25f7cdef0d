import { type Dtype, DTYPES } from "./dtype.ts";
import { Fault } from "./errors.ts";
import { CLOSE_OBJECT, JsonScanner, OPEN_OBJECT, QUOTE } from "./json_scanner.ts";
import type { Description } from "./shape.ts";
import { quote } from "./text.ts";

/** The header's one key that is not a tensor. */
export const METADATA_KEY = "__metadata__";

/** Free text about a model. The record has no prototype, so any key is safe. */
export type Metadata = Readonly<Record<string, string>>;

/** One tensor of a header. */
export interface Entry<Store> extends Description {
  readonly name: string;
  /** Counted from the start of the file. */
  readonly byteOffset: number;
  readonly byteLength: number;
  /** What holds the bytes. It is set while scanning, which spares a model a second pass over a large header. */
  readonly store: Store;
}

/** What a header says. */
export interface ScannedHeader<Store> {
  readonly metadata: Metadata;
  readonly entries: Map<string, Entry<Store>>;
}

/** Where a header was found, and how strict to be. */
export interface ScanContext<Store> {
  readonly store: Store;
  readonly dataOffset: number;
  /** If given, a metadata value that is not a string is reported here and kept as its JSON text. */
  readonly onLooseMetadata?: (key: string) => void;
}

const DTYPE_BY_NAME: ReadonlyMap<string, Dtype> = new Map(DTYPES.map((dtype) => [dtype, dtype]));
const decoder = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/** Reads a header's JSON in one pass. It checks names and types, and leaves the byte ranges to `checkLayout`. */
export function scanHeader<Store>(bytes: Uint8Array, context: ScanContext<Store>): ScannedHeader<Store> {
  const json = new JsonScanner(decode(bytes));
  const entries = new Map<string, Entry<Store>>();
  let metadata: Metadata | undefined;
  json.expect(OPEN_OBJECT);
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const name = json.key();
    if (name === METADATA_KEY) {
      if (metadata) throw duplicate("key", name);
      metadata = scanMetadata(json, context.onLooseMetadata);
    } else {
      const { size } = entries;
      if (entries.set(name, scanEntry(json, name, context)).size === size) throw duplicate("tensor", name);
    }
  }
  if (json.peek() === 0) {
    throw new Fault("invalid-header", "its header is padded with NUL bytes, not spaces. Run `tensorfile repair`.");
  }
  if (json.peek() >= 0) throw json.unexpected("the end");
  return { entries, metadata: metadata ?? toMetadata([]) };
}

/** Makes a frozen record without a prototype. */
export function toMetadata(pairs: Iterable<readonly [string, string]>): Metadata {
  const record: Record<string, string> = Object.create(null);
  for (const [key, value] of pairs) record[key] = value;
  return Object.freeze(record);
}

function decode(bytes: Uint8Array): string {
  try {
    return decoder.decode(bytes);
  } catch {
    throw new Fault("invalid-header", "its header is not valid UTF-8. Download or save the file again.");
  }
}

function duplicate(kind: string, name: string): Fault {
  return new Fault(
    "duplicate-name",
    `the ${kind} ${quote(name)} appears more than once in its header, so two readers could see two models.`,
  );
}

function scanMetadata(json: JsonScanner, onLoose?: (key: string) => void): Metadata {
  const pairs = new Map<string, string>();
  if (!json.take(OPEN_OBJECT)) {
    if (json.skip(1) === "null") return toMetadata(pairs);
    throw new Fault("invalid-metadata", `${quote(METADATA_KEY)} must be an object of strings.`);
  }
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const key = json.key();
    if (pairs.has(key)) throw duplicate("metadata key", key);
    const isString = json.peek() === QUOTE;
    pairs.set(key, isString ? json.string() : json.skip(2));
    if (isString) continue;
    if (!onLoose) {
      throw new Fault(
        "invalid-metadata",
        `the metadata value of ${quote(key)} is not a string. Run \`tensorfile repair\`.`,
      );
    }
    onLoose(key);
  }
  return toMetadata(pairs);
}

function scanEntry<Store>(json: JsonScanner, name: string, context: ScanContext<Store>): Entry<Store> {
  let dtype: Dtype | undefined, shape: number[] | undefined, offsets: number[] | undefined;
  if (!json.take(OPEN_OBJECT)) throw badEntry(name, `must be an object, but is ${json.found()}`);
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const field = json.key();
    if (field === "dtype" && !dtype) dtype = scanDtype(json, name);
    else if (field === "shape" && !shape) shape = scanIntegers(json, name, field);
    else if (field === "data_offsets" && !offsets) offsets = scanIntegers(json, name, field);
    else if (field === "dtype" || field === "shape" || field === "data_offsets") {
      throw badEntry(name, `has more than one "${field}"`);
    } else json.skip(2);
  }
  if (!dtype || !shape || !offsets) {
    throw badEntry(name, `has no "${!dtype ? "dtype" : !shape ? "shape" : "data_offsets"}"`);
  }
  if (offsets.length !== 2) throw badEntry(name, `needs 2 numbers in "data_offsets" but has ${offsets.length}`);
  const byteOffset = context.dataOffset + offsets[0];
  return { name, dtype, shape, byteOffset, byteLength: offsets[1] - offsets[0], store: context.store };
}

function scanDtype(json: JsonScanner, name: string): Dtype {
  if (json.peek() !== QUOTE) throw badEntry(name, `needs a string as its "dtype" but has ${json.found()}`);
  const spelling = json.string();
  const dtype = DTYPE_BY_NAME.get(spelling);
  if (dtype) return dtype;
  throw new Fault(
    "unsupported-dtype",
    `the tensor ${quote(name)} has the dtype ${quote(spelling)}, which is none of ${DTYPES.join(", ")}.`,
  );
}

function scanIntegers(json: JsonScanner, name: string, field: string): number[] {
  const values = json.integers();
  if (values) return values;
  throw badEntry(name, `needs an array of whole numbers from 0 to 2^53 - 1 as its "${field}" but has ${json.found()}`);
}

function badEntry(name: string, detail: string): Fault {
  return new Fault("invalid-header", `the header's entry for ${quote(name)} ${detail}.`);
}

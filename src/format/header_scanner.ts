import { matchEntries, matchMetadata, type Start } from "./compact_header.ts";
import { type Dtype, DTYPES, isDtype } from "./dtype.ts";
import { Entries, type Form, type Owner } from "./entries.ts";
import { Fault } from "./errors.ts";
import { CLOSE_ARRAY, CLOSE_OBJECT, COMMA, JsonScanner, OPEN_ARRAY, OPEN_OBJECT, QUOTE } from "./json_scanner.ts";
import { mappedNames } from "./names.ts";
import { byteLengthOf } from "./shape.ts";
import { quote } from "./text.ts";

/** The header's one key that is not a tensor. */
export const METADATA_KEY = "__metadata__";

/** Free text about a model. The record has no prototype, so any key is safe. */
export type Metadata = Readonly<Record<string, string>>;

/** Where a header was found, and how strict to be. */
export interface ScanContext<Listing extends Owner> {
  readonly listing: Listing;
  readonly dataOffset: number;
  /** If given, a metadata value that is not a string is reported here and kept as its JSON text. */
  readonly onLooseMetadata?: (key: string) => void;
}

interface Scanned<Listing extends Owner> {
  readonly metadata: Metadata;
  readonly entries: Entries<Listing>;
  readonly unknownField?: string;
}

const NO_METADATA = toMetadata([]);

/** Reads a header's JSON in one pass. It checks names and types, and leaves the byte ranges to `checkLayout`. */
export function scanHeader<Listing extends Owner>(bytes: Uint8Array, context: ScanContext<Listing>): Scanned<Listing> {
  const start = matchMetadata(bytes, METADATA_KEY) ?? scanStart(bytes, context);
  const matched = start.more ? matchEntries(bytes.subarray(start.position), METADATA_KEY) : undefined;
  return matched
    ? { entries: new Entries(matched, context.listing, context.dataOffset), metadata: start.metadata ?? NO_METADATA }
    : scanRest(bytes, start, context);
}

/** Writers put the metadata first, if there is any. */
function scanStart(bytes: Uint8Array, { onLooseMetadata }: ScanContext<Owner>): Start {
  const json = new JsonScanner(bytes);
  json.expect(OPEN_OBJECT);
  const metadata = json.takeText(`"${METADATA_KEY}":`) ? scanMetadata(json, onLooseMetadata) : undefined;
  const more = metadata ? json.more(CLOSE_OBJECT) : !json.take(CLOSE_OBJECT);
  // The short cut starts at a name, and Python puts a space before that.
  json.peek();
  return { metadata, more, position: json.position };
}

function scanRest<Listing extends Owner>(
  bytes: Uint8Array,
  { metadata, more, position }: Start,
  { listing, dataOffset, onLooseMetadata }: ScanContext<Listing>,
): Scanned<Listing> {
  const json = new JsonScanner(bytes), scanner = new EntryScanner(json);
  json.position = position;
  for (; more; more = json.more(CLOSE_OBJECT)) {
    if (scanner.scan()) continue;
    if (metadata) throw duplicate("key", METADATA_KEY);
    metadata = scanMetadata(json, onLooseMetadata);
  }
  if (json.peek() === 0) {
    throw new Fault("invalid-header", "its header is padded with NUL bytes, not spaces. Run `tensorfile repair`.");
  }
  if (json.peek() >= 0) throw json.unexpected("the end");
  const { forms, offsets } = scanner, names = mappedNames(scanner.list);
  if (names.repeated !== undefined) throw duplicate("tensor", names.repeated);
  return {
    entries: new Entries({ names, formAt: (row) => forms[row], offsets }, listing, dataOffset),
    metadata: metadata ?? NO_METADATA,
    unknownField: scanner.unknownField,
  };
}

/** Makes a frozen record without a prototype. */
export function toMetadata(pairs: Iterable<readonly [string, string]>): Metadata {
  const record: Record<string, string> = Object.create(null);
  for (const [key, value] of pairs) record[key] = value;
  return Object.freeze(record);
}

function duplicate(kind: string, name: string): Fault {
  return new Fault(
    "duplicate-name",
    `the ${kind} ${quote(name)} appears more than once in its header, so two readers could see two models.`,
    kind === "tensor" ? name : undefined,
  );
}

function scanMetadata(json: JsonScanner, onLoose?: (key: string) => void): Metadata {
  const record: Record<string, string> = Object.create(null);
  if (!json.take(OPEN_OBJECT)) {
    if (json.source(1) === "null") return Object.freeze(record);
    throw new Fault("invalid-metadata", `${quote(METADATA_KEY)} must be an object of strings.`);
  }
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const key = json.key();
    if (key in record) throw duplicate("metadata key", key);
    const isString = json.peek() === QUOTE;
    record[key] = isString ? json.string() : json.source(2);
    if (isString) continue;
    if (!onLoose) {
      throw new Fault(
        "invalid-metadata",
        `the metadata value of ${quote(key)} is not a string. Run \`tensorfile repair\`.`,
      );
    }
    onLoose(key);
  }
  return Object.freeze(record);
}

/** Scans the members of a header that are tensors into columns. */
class EntryScanner {
  readonly list: string[] = [];
  readonly forms: Form[] = [];
  readonly offsets: number[] = [];
  unknownField: string | undefined;
  readonly #json: JsonScanner;
  /** A model has few forms, so its entries share them. */
  readonly #known = new Map<string, Form>();
  #name = "";

  constructor(json: JsonScanner) {
    this.#json = json;
  }

  /** Scans one member. If it is the metadata, stops before its value and returns `false`. */
  scan(): boolean {
    const name = this.#name = this.#json.key();
    if (name === METADATA_KEY) return false;
    this.forms.push(this.#scanFields());
    this.list.push(name);
    return true;
  }

  #scanFields(): Form {
    const json = this.#json;
    let dtype: Dtype | undefined, shape: number[] | undefined, hasOffsets = false;
    if (!json.take(OPEN_OBJECT)) throw this.#bad(`must be an object, but is ${json.found()}`);
    for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
      const field = json.key();
      if (field === "dtype" && !dtype) dtype = this.#scanDtype();
      else if (field === "shape" && !shape) {
        shape = json.integers();
        if (!shape) throw this.#badNumbers("an array of", field);
      } else if (field === "data_offsets" && !hasOffsets) {
        hasOffsets = this.#scanOffsets();
        if (!hasOffsets) throw this.#badNumbers("two", field);
      } else if (field === "dtype" || field === "shape" || field === "data_offsets") {
        throw this.#bad(`has more than one "${field}"`);
      } else {
        this.unknownField ??= field;
        json.skip(2);
      }
    }
    if (!dtype || !shape || !hasOffsets) {
      throw this.#bad(`has no "${!dtype ? "dtype" : !shape ? "shape" : "data_offsets"}"`);
    }
    const key = `${dtype} ${shape}`,
      form = this.#known.get(key) ?? { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
    this.#known.set(key, form);
    return form;
  }

  #scanDtype(): Dtype {
    const json = this.#json;
    if (json.peek() !== QUOTE) throw this.#bad(`needs a string as its "dtype" but has ${json.found()}`);
    const spelling = json.string();
    if (isDtype(spelling)) return DTYPES[DTYPES.indexOf(spelling)];
    throw new Fault(
      "unsupported-dtype",
      `the tensor ${quote(this.#name)} has the dtype ${quote(spelling)}, which is none of ${DTYPES.join(", ")}.`,
      this.#name,
    );
  }

  #scanOffsets(): boolean {
    const json = this.#json, { offsets } = this, at = 2 * this.forms.length;
    return json.take(OPEN_ARRAY) && (offsets[at] = json.integer()) >= 0 && json.take(COMMA) &&
      (offsets[at + 1] = json.integer()) >= 0 && json.take(CLOSE_ARRAY);
  }

  #badNumbers(amount: string, field: string): Fault {
    return this.#bad(
      `needs ${amount} whole numbers from 0 to 2^53 - 1 as its "${field}" but has ${this.#json.found()}`,
    );
  }

  #bad(detail: string): Fault {
    return new Fault(
      "invalid-header",
      `the header's entry for ${quote(this.#name)} ${detail}.`,
      this.#name,
    );
  }
}

import { type Dtype, DTYPES, isDtype } from "./dtype.ts";
import { columnsOf, Entries, type EntryBatch, type EntryOwner, type Form, type MatchedEntries } from "./entries.ts";
import { Fault } from "./errors.ts";
import { CLOSE_ARRAY, CLOSE_OBJECT, COMMA, JsonScanner, OPEN_ARRAY, OPEN_OBJECT, QUOTE } from "./json_scanner.ts";
import { byteLengthOf } from "./shape.ts";
import { quote } from "./text.ts";
import { matchEntries, paysToMatch } from "./usual_entries.ts";

/** The header's one key that is not a tensor. */
export const METADATA_KEY = "__metadata__";

/** Free text about a model. The record has no prototype, so any key is safe. */
export type Metadata = Readonly<Record<string, string>>;

/** Where a header was found, and how strict to be. */
export interface ScanContext<Listing extends EntryOwner> {
  readonly listing: Listing;
  readonly dataOffset: number;
  /** If given, a metadata value that is not a string is reported here and kept as its JSON text. */
  readonly onLooseMetadata?: (key: string) => void;
}

interface Scanned<Listing extends EntryOwner> {
  readonly metadata: Metadata;
  readonly entries: Entries<Listing>;
  readonly unknownField?: string;
}

/** The header kernel stops at each unusual entry, and is tried this often. After that, the rest are probably unusual too. */
const SHORT_CUTS = 8;

/**
 * Reads a header's JSON in one pass, with up to so many `shortCuts`. It checks names and types, and leaves the byte ranges
 * to `checkLayout`.
 */
export function scanHeader<Listing extends EntryOwner>(
  bytes: Uint8Array,
  context: ScanContext<Listing>,
  shortCuts = paysToMatch(bytes.length) ? SHORT_CUTS : 0,
): Scanned<Listing> {
  const json = new JsonScanner(bytes);
  const parts: EntryBatch[] = [];
  let metadata: Metadata | undefined;
  let scanner: EntryScanner | undefined;
  let unknownField: string | undefined;
  const tryShortCut = (): MatchedEntries | undefined => {
    shortCuts--;
    return matchEntries(bytes.subarray(json.position));
  };
  json.expect(OPEN_OBJECT);
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const run = shortCuts > 0 && !json.isAt(`"${METADATA_KEY}"`) && tryShortCut();
    if (run) {
      parts.push(run);
      json.position += run.byteLength;
      scanner = undefined;
      continue;
    }
    const key = json.key();
    if (key === METADATA_KEY) {
      if (metadata) throw duplicate("key", METADATA_KEY);
      metadata = scanMetadata(json, context.onLooseMetadata);
      continue;
    }
    if (!scanner) {
      scanner = new EntryScanner(json);
      parts.push(scanner);
    }
    scanner.scan(key);
    unknownField ??= scanner.unknownField;
  }
  if (json.peek() >= 0) throw unexpectedPadding(json);
  const columns = columnsOf(parts);
  const { names } = columns;
  if (names.repeated !== undefined) throw duplicate("tensor", names.repeated);
  // The metadata had the fields of a tensor, so the kernel took it for one. Scan again without the kernel.
  if (names.indexOf(METADATA_KEY) >= 0) return scanHeader(bytes, context, 0);
  const entries = new Entries(columns, context.listing, context.dataOffset);
  return { entries, metadata: metadata ?? toMetadata([]), unknownField };
}

function unexpectedPadding(json: JsonScanner): Fault {
  return json.peek() === 0
    ? new Fault("invalid-header", "its header is padded with NUL bytes, not spaces. Run `tensorfile repair`.")
    : json.unexpected("the end");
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
class EntryScanner implements EntryBatch {
  readonly list: string[] = [];
  readonly offsets: number[] = [];
  readonly formAt: EntryBatch["formAt"];
  unknownField: string | undefined;
  readonly #forms: Form[] = [];
  readonly #json: JsonScanner;
  /** A model has few forms, so its entries share them. */
  readonly #known = new Map<string, Form>();
  #name = "";

  constructor(json: JsonScanner) {
    const forms = this.#forms;
    this.formAt = (row) => forms[row];
    this.#json = json;
  }

  /** Scans the entry of the tensor `name`. */
  scan(name: string): void {
    this.#name = name;
    this.#forms.push(this.#scanFields());
    this.list.push(name);
  }

  #scanFields(): Form {
    const json = this.#json;
    let dtype: Dtype | undefined;
    let shape: number[] | undefined;
    let hasOffsets = false;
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
    if (!dtype) throw this.#bad('has no "dtype"');
    if (!shape) throw this.#bad('has no "shape"');
    if (!hasOffsets) throw this.#bad('has no "data_offsets"');
    const key = `${dtype} ${shape}`;
    const form = this.#known.get(key) ?? { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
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
    const json = this.#json;
    if (!json.take(OPEN_ARRAY)) return false;
    const start = json.integer();
    if (start < 0 || !json.take(COMMA)) return false;
    const end = json.integer();
    this.offsets.push(start, end);
    return end >= 0 && json.take(CLOSE_ARRAY);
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

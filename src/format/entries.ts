import { mappedNames, type Names } from "./names.ts";
import type { Description } from "./shape.ts";

/** What a header's entries belong to. */
export interface EntryOwner {
  /** What holds their bytes. */
  readonly source: unknown;
}

/** One tensor of a header. */
export interface Entry<Listing extends EntryOwner = EntryOwner> extends Description {
  readonly name: string;
  /** Counted from the start of the file. */
  readonly byteOffset: number;
  readonly byteLength: number;
  readonly source: Listing["source"];
  readonly listing: Listing;
}

/** The part of a read-only `Map` that tensors are looked up through. */
export interface ByName<T> extends Iterable<[string, T]> {
  readonly size: number;
  has(name: string): boolean;
  get(name: string): T | undefined;
  keys(): IteratorObject<string, undefined>;
  values(): IteratorObject<T, undefined>;
}

/** A dtype and a shape, which many tensors may share, with the bytes that they take. */
export interface Form extends Description {
  readonly byteLength: number;
}

/** A header's tensors by position. */
export interface Columns {
  readonly names: Names;
  formAt(row: number): Form;
  /** The two `data_offsets` of each. */
  readonly offsets: ArrayLike<number>;
}

/** Entries that follow each other in a header. */
export interface EntryBatch extends Omit<Columns, "names"> {
  readonly list: readonly string[];
  /** An index of `list`, if there is one already. */
  readonly names?: Names;
}

/** Entries that the header kernel has matched, and the length of their text. */
export interface MatchedEntries extends EntryBatch {
  readonly byteLength: number;
}

/** The columns of a header that was read in `parts`. */
export function columnsOf(parts: readonly EntryBatch[]): Columns {
  const { list, names = mappedNames(list), formAt, offsets } = parts.length === 1 ? parts[0] : joined(parts);
  return { names, formAt, offsets };
}

function joined(parts: readonly EntryBatch[]): EntryBatch {
  const list = ([] as string[]).concat(...parts.map(({ list }) => list));
  const forms = Array<Form>(list.length);
  const offsets = new Float64Array(2 * list.length);
  let at = 0;
  for (const part of parts) {
    for (let row = 0; row < part.list.length; row++) {
      forms[at] = part.formAt(row);
      offsets[2 * at] = part.offsets[2 * row];
      offsets[2 * at + 1] = part.offsets[2 * row + 1];
      at++;
    }
  }
  return { list, formAt: (row) => forms[row], offsets };
}

/** The entries of a header. Each becomes an object when it is first asked for, and stays that object. */
export class Entries<Listing extends EntryOwner> implements ByName<Entry<Listing>> {
  readonly size: number;
  readonly columns: Columns;
  readonly #listing: Listing;
  readonly #dataOffset: number;
  readonly #made: (Entry<Listing> | undefined)[];

  constructor(columns: Columns, listing: Listing, dataOffset: number) {
    this.size = columns.names.list.length;
    this.columns = columns;
    this.#made = Array(this.size);
    this.#listing = listing;
    this.#dataOffset = dataOffset;
  }

  has(name: string): boolean {
    return this.columns.names.indexOf(name) >= 0;
  }

  get(name: string): Entry<Listing> | undefined {
    const row = this.columns.names.indexOf(name);
    return row < 0 ? undefined : this.at(row);
  }

  at(row: number): Entry<Listing> {
    const known = this.#made[row];
    if (known) return known;
    const { names, formAt, offsets } = this.columns;
    const { dtype, shape, byteLength } = formAt(row);
    const listing = this.#listing;
    // V8 would store a number from a Float64Array as a heap object. `Math.trunc` turns it into a small integer.
    const byteOffset = Math.trunc(this.#dataOffset + offsets[2 * row]);
    const name = names.list[row];
    const entry = { name, dtype, shape, byteOffset, byteLength, source: listing.source, listing };
    this.#made[row] = entry;
    return entry;
  }

  keys(): IteratorObject<string, undefined> {
    return this.columns.names.list.values();
  }

  values(): IteratorObject<Entry<Listing>, undefined> {
    for (let row = 0; row < this.size; row++) this.at(row);
    return (this.#made as Entry<Listing>[]).values();
  }

  *[Symbol.iterator](): Iterator<[string, Entry<Listing>]> {
    for (let row = 0; row < this.size; row++) yield [this.columns.names.list[row], this.at(row)];
  }
}

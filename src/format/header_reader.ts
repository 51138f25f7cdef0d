import type { ByName, Entry, EntryOwner } from "./entries.ts";
import { Fault } from "./errors.ts";
import { type Metadata, scanHeader } from "./header_scanner.ts";
import { checkLayout } from "./layout_check.ts";
import { nameWrongFile, SNIFF_BYTES } from "./wrong_file.ts";

/** The size of the little-endian number that opens a file and gives its header's length. */
export const LENGTH_BYTES = 8;
/** The format's limit on a header. */
export const MAX_HEADER_BYTES = 100_000_000;

/** Something that claims to be a safetensors file. */
export interface Candidate {
  /** Infinite if it is not known yet. */
  readonly byteLength: number;
  /** Its first `byteLength` bytes, as a view or a copy. Never asked for more than it has. */
  start(byteLength: number): Uint8Array;
}

/** A header that has passed every check. */
export interface Header<Listing extends EntryOwner = EntryOwner> {
  readonly metadata: Metadata;
  readonly entries: ByName<Entry<Listing>>;
  readonly dataOffset: number;
  /** The first field of an entry that the format does not define, which another reader might act on. */
  readonly unknownField?: string;
  /** The size that it gives its file. */
  readonly fileByteLength?: number;
}

/** The length of the header, as the first eight bytes of a file give it. */
function claimedLength(start: Uint8Array): bigint {
  return new DataView(start.buffer, start.byteOffset).getBigUint64(0, true);
}

/** Finds the JSON of a header, and returns a view of it. */
export function locateHeader(file: Candidate): Uint8Array {
  if (file.byteLength < LENGTH_BYTES) throw cutOff(LENGTH_BYTES, file.byteLength);
  const length = claimedLength(file.start(LENGTH_BYTES));
  if (length > MAX_HEADER_BYTES) throw tooLong(length);
  const dataOffset = LENGTH_BYTES + Number(length);
  if (dataOffset > file.byteLength) throw cutOff(dataOffset, file.byteLength);
  return file.start(dataOffset).subarray(LENGTH_BYTES);
}

/** What to throw for an `error` in reading `file`. If it is a fault and the file is of another kind, that is said instead. */
export function diagnosed(error: unknown, file: Candidate): unknown {
  return error instanceof Fault && nameWrongFile(file.start(Math.min(SNIFF_BYTES, file.byteLength))) || error;
}

/** Reads a header and applies every rule of the format. Throws a `Fault`. */
export function readHeader<Listing extends EntryOwner>(
  file: Candidate,
  listing: Listing,
): Header<Listing> & { readonly fileByteLength: number } {
  try {
    const json = locateHeader(file);
    const dataOffset = LENGTH_BYTES + json.length;
    const { entries, metadata, unknownField } = scanHeader(json, { listing, dataOffset });
    const fileByteLength = checkLayout(entries.columns, dataOffset, file.byteLength);
    return { entries, metadata, dataOffset, unknownField, fileByteLength };
  } catch (error) {
    throw diagnosed(error, file);
  }
}

function tooLong(length: bigint): Fault {
  return new Fault(
    "header-too-large",
    `its header claims ${length} bytes, and the format allows ${MAX_HEADER_BYTES}. Download it again.`,
  );
}

function cutOff(needed: number, actual: number): Fault {
  return new Fault(
    "truncated",
    `it ends inside its header, which needs ${needed} bytes, but the file has ${actual}, ` +
      `so at least ${needed - actual} are missing. Download it again.`,
  );
}

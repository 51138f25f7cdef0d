import { readerInto, tryRead } from "../../ffi/file_io.ts";
import { Fault } from "../format/errors.ts";
import { type Bytes, type Expression, forEachLeaf } from "../tensor/expression.ts";
import { backedBy, type BackingFile, guarded } from "../tensor/mappings.ts";
import type { Input, Read } from "../tensor/read.ts";
import type { Checksums } from "./digests.ts";
import type { RangeMap } from "./ranges.ts";

/** How to read a source for which each read has a high fixed cost. */
export interface FetchPolicy {
  /** A gap up to this size costs less than a read of its own. */
  readonly maxGapBytes: number;
  /** Whether `readIntoSync` throws. */
  readonly asyncOnly: boolean;
  /** Whether going back means starting again from the first byte. */
  readonly sequential?: boolean;
}

/** Plain data from which another thread can read a source. */
export type Handle =
  /** A descriptor, where there is FFI. */
  | { readonly fd: number }
  /** A file to open, which must still have this stamp. */
  | { readonly path: string; readonly stamp: string }
  /** Memory at an address. Unless it `isPrivate`, a user could free it meanwhile. */
  | { readonly address: number; readonly byteLength: number; readonly isPrivate: boolean }
  /** A view of a `SharedArrayBuffer`. */
  | { readonly shared: Uint8Array }
  /** Some ranges of a source, which lie in other memory. */
  | { readonly staged: Handle; readonly map: RangeMap }
  /** A source whose chunks must match their digests. */
  | { readonly checked: Handle; readonly sums: Checksums };

/** A handle, with what must be done once no thread uses it. */
export interface Share {
  readonly handle: Handle;
  release?(): void;
}

/** Random access to bytes that are not in memory. Reads fill their target or throw: there are no short reads. */
export interface ByteSource {
  readonly byteLength: number;
  /** If set, a job fetches what it needs through `readInto` before it computes. */
  readonly fetching?: FetchPolicy;
  /** A size that makes better chunks than a smaller one, because reads are rounded out to large units. */
  readonly chunkHint?: number;
  /** Whether `readInto` has the pool hash what it reads. */
  readonly isHashed?: boolean;
  /** Whether it serves only a reader that lists tensors, and no job. */
  readonly isListingOnly?: boolean;
  readIntoSync(target: Uint8Array, byteOffset: number): void;
  /** A read that leaves this thread free. With `fetching`, it gets a signal that is also aborted when its job ends. */
  readInto?(target: Uint8Array, byteOffset: number, signal?: AbortSignal): Promise<void>;
  /** Throws if the bytes have changed since they were listed. A job asks after its reads, before it delivers. */
  verify?(): void;
  /** Lets another thread read it, if that is possible. */
  share?(): Share | undefined;
  /** Whether a sample of a range shows that it needs a read from a disk. */
  isCold?(byteOffset: number, byteLength: number): boolean;
}

/** Where bytes come from. */
export type Source = ByteSource | Uint8Array;

/** An expression whose leaves are ranges of sources, which is what a job takes. */
export type Resolved<S = Source> = Expression<Bytes<S>>;

/** How `source` must be fetched, if it must. */
export function fetchingOf(source: Source): FetchPolicy | undefined {
  return source instanceof Uint8Array ? undefined : source.fetching;
}

/** Whether `test` holds for some leaf of `expression`. */
export function someLeaf(expression: Resolved, test: (leaf: Bytes<Source>) => unknown): boolean {
  let isFound = false;
  forEachLeaf(expression, (leaf) => {
    isFound ||= Boolean(test(leaf));
  });
  return isFound;
}

/** The `bytes` of a tensor that was handed out, as the source of a job in place of `source`. They fail if that file changes. */
export function standingFor(source: Source, bytes: Uint8Array): Uint8Array {
  return "verifyInPlace" in source ? backedBy(bytes, source as ByteSource & BackingFile) : bytes;
}

/** `source` as this thread reads it at once. */
export function inputOf(source: Source): Input {
  if (source instanceof Uint8Array) return guarded(source);
  return (target, byteOffset) => source.readIntoSync(target, byteOffset);
}

/** A string that identifies one version of one file. */
export function stampOf({ dev, ino, size, mtimeMs }: Record<"dev" | "ino" | "size" | "mtimeMs", number>): string {
  // A journal may be read by another runtime, and Deno gives whole milliseconds.
  return `${dev}:${ino}:${size}:${Math.floor(mtimeMs)}`;
}

/** The fault for a source that is no longer what was listed. */
export function changedSinceOpening(): Fault {
  return new Fault("file-changed", "it was changed, replaced or removed after it was opened. Open it again.");
}

/** Reads a descriptor through libc. If that fails, `otherwise` reads instead, or says why it cannot. */
export function descriptorInput(fd: number, otherwise: Read): Input {
  const read: Read = (target, byteOffset) => tryRead(fd, target, byteOffset) || otherwise(target, byteOffset);
  read.loadInto = (heap) => readerInto(heap, fd, otherwise);
  return read;
}

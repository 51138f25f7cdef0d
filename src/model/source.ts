import type { ByName, Entry } from "../format/entries.ts";
import type { Header } from "../format/header_reader.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { readFrom } from "../tensor/read.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Host } from "./host.ts";
import type { Settings } from "./weights/settings.ts";

/** How to read a source for which each read has a high fixed cost. */
export interface Fetching {
  /** A gap up to this size costs less than a read of its own. */
  readonly maxGapBytes: number;
  /** Whether `readIntoSync` throws. */
  readonly asyncOnly: boolean;
  /** Whether going back means starting again from the first byte. */
  readonly sequential?: boolean;
}

/** Random access to bytes that are not in memory. Reads fill their target or throw: there are no short reads. */
export interface ByteSource {
  readonly byteLength: number;
  /** If set, jobs fetch what they need before they run. */
  readonly fetching?: Fetching;
  /** With `fetching`, it gets its job's signal, which is also aborted when the job ends. */
  readInto(target: Uint8Array, byteOffset: number, signal?: AbortSignal): Promise<void>;
  readIntoSync(target: Uint8Array, byteOffset: number): void;
  /** Throws if the bytes have changed since the header was read. A job asks after its reads, before it delivers. */
  verify(): void;
}

/** `source` with the methods of one that is not in memory. */
export function asByteSource(source: ByteSource | Uint8Array): ByteSource {
  if (!(source instanceof Uint8Array)) return source;
  return syncSource(source.length, (target, byteOffset) => readFrom(source, target, byteOffset));
}

/** A source that cannot change, and whose every read is done at once. */
export function syncSource(byteLength: number, readIntoSync: ByteSource["readIntoSync"]): ByteSource {
  return { byteLength, readIntoSync, readInto: (target, at) => Promise.try(readIntoSync, target, at), verify() {} };
}

/** What holds the tensors of one header. */
export interface Store {
  readonly path: string | undefined;
  readonly source: ByteSource | Uint8Array;
  readonly header: Header<Store>;
  /** One tensor's bytes: a view if possible, else a copy. */
  bytesOf(entry: Entry<Store>): Uint8Array;
  close(): void;
}

/** A tensor as it is stored. */
export interface Stored extends Entry<Store> {
  /** Gives its bytes if they do not lie in the store as they are, as for a transposed tensor of a checkpoint. */
  readonly source?: ByteSource;
  /** What `get` has handed out. It may have been edited, so from then on it is the source. */
  tensor?: Tensor;
}

/** Where on a disk a model was opened. */
export interface Origin {
  /** The full path of its file or its index. */
  readonly path: string;
  /** The versions of its files that were opened, and those that saves of it have put in their place. */
  readonly stamps: Set<string>;
}

/** What a model and all its selections share. */
export interface Catalog {
  /** What to call the model in messages. */
  readonly label: string;
  /** Its file or its index, if it has one. */
  readonly path?: string;
  readonly origin?: Origin;
  /** The rows of its index, if it has one. Its shards may hold more tensors. */
  readonly weightMap?: ReadonlyMap<string, string>;
  readonly metadata: Metadata;
  readonly tensors: ByName<Stored>;
  readonly stores: readonly Store[];
  readonly host: Host;
  /** Gives what the configuration beside it says of quantization. */
  readonly readSettings?: () => Settings | undefined;
  closed: boolean;
}

/** Throws if the model has been closed. */
export function checkOpen({ closed, label }: Catalog): void {
  if (closed) throw new TypeError(`Cannot read from ${label}: it is closed. Tensors taken before that stay valid.`);
}

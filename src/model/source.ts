import type { ByName, Entry } from "../format/entries.ts";
import type { Header } from "../format/header_reader.ts";
import type { Metadata } from "../format/header_scanner.ts";
import type { Tensor } from "../tensor/tensor.ts";
import type { Host } from "./host.ts";

/** Random access to bytes that are not in memory. Reads fill their target or throw: there are no short reads. */
export interface ByteSource {
  readonly byteLength: number;
  readInto(target: Uint8Array, byteOffset: number): Promise<void>;
  readIntoSync(target: Uint8Array, byteOffset: number): void;
  /** Throws if the bytes have changed since the header was read. A job asks after its reads, before it delivers. */
  verify(): void;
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

/** What a model and all its selections share. */
export interface Catalog {
  /** What to call the model in messages. */
  readonly label: string;
  readonly metadata: Metadata;
  readonly tensors: ByName<Stored>;
  readonly stores: readonly Store[];
  readonly host: Host;
  closed: boolean;
}

/** Throws if the model has been closed. */
export function checkOpen({ closed, label }: Catalog): void {
  if (closed) throw new TypeError(`Cannot read from ${label}: it is closed. Tensors taken before that stay valid.`);
}

import { countGarbage } from "../../ffi/garbage.ts";
import type { ByteSource } from "../engine/source.ts";
import type { Layout } from "../format/header_writer.ts";

/** Takes the bytes of one file. */
export interface Sink {
  /** Done with `bytes` once it resolves. */
  write(bytes: Uint8Array, byteOffset: number): Promise<void>;
  /** Copies a range without bringing it into this process, and returns whether it could. */
  copy?(source: ByteSource, range: { byteOffset: number; byteLength: number }, byteOffset: number): boolean;
  /** Called once, after every byte has been written. */
  finish(): Promise<void>;
}

/** Holds bytes whose place in a file is not known yet. */
export interface Spool extends Sink {
  /** Gives them back in order, once it is finished. */
  read(): AsyncIterable<Uint8Array>;
  /** It does not fail. */
  remove(): Promise<void>;
}

/** What a write has changed in its folder. */
export interface Placed {
  /** The paths of the files, with the index last if there is one. Empty for a stream. */
  readonly files: readonly string[];
  /** The files of the replaced model that were deleted. */
  readonly removed: readonly string[];
}

/** Where the files of one model go. */
export interface Destination {
  /** What to call it in messages. */
  readonly label: string;
  readonly path?: string;
  /** Whether it computes on every byte that it is given. */
  readonly scans?: boolean;
  /** Whether bytes must come strictly in order. */
  readonly ordered: boolean;
  /** Starts the file `layouts[index]`. */
  open(layouts: readonly Layout[], index: number): Sink;
  /** Starts a spool beside the files. Only a destination that is `ordered` has none. */
  spool?(): Spool;
  /** Makes the finished files appear, all or none. */
  commit(layouts: readonly Layout[]): Promise<Placed>;
  /** Takes back whatever has not appeared yet. It does not fail. */
  discard(reason: unknown): Promise<void>;
}

/** One file on a stream, which is closed at the end, or aborted on failure. */
export function streamDestination(stream: WritableStream<Uint8Array>): Destination {
  const writer = stream.getWriter();
  // Every failure also rejects a write or the close, where it is reported.
  writer.closed.catch(() => {});
  return {
    label: "the stream",
    ordered: true,
    // A stream may keep a chunk, and our buffers are used again.
    open: () => ({
      write(bytes) {
        countGarbage(bytes.length);
        return writer.write(new Uint8Array(bytes));
      },
      finish: () => Promise.resolve(),
    }),
    commit: () => writer.close().then(() => ({ files: [], removed: [] })),
    discard: (reason) => writer.abort(reason).catch(() => {}),
  };
}

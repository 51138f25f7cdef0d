// Fetching a file from its first byte to its last, over several connections.

import { giveBackBuffer, takeBuffer } from "../../engine/buffers.ts";
import type { RemoteFile } from "./remote_file.ts";
import { Transfer } from "./transfer.ts";

const PIECE_BYTES = 2 ** 22;

/** How to fetch a whole file. */
export interface WholeFileOptions {
  /** Where to start. */
  readonly from?: number;
  /** How many requests may be under way. */
  readonly connections?: number;
  readonly signal?: AbortSignal;
}

/** The bytes of `file` in order. Each piece is a view that is good until the next is asked for. */
export async function* piecesOf(
  file: RemoteFile,
  { from = 0, connections = 8, signal: given }: WholeFileOptions,
): AsyncGenerator<Uint8Array> {
  const stop = new AbortController();
  const signal = AbortSignal.any([stop.signal, given ?? stop.signal]);
  const transfer = new Transfer(file, signal);
  const ahead: Promise<Uint8Array>[] = [];
  const buffers = [takeBuffer(Math.min(PIECE_BYTES, file.byteLength - from))];
  const [first] = buffers;
  const ask = (buffer: Uint8Array): void => {
    const bytes = buffer.subarray(0, file.byteLength - from);
    const reading = file.readInto(bytes, from, signal).then(() => bytes);
    reading.catch(() => {});
    ahead.push(reading);
    from += bytes.length;
  };
  try {
    // The first answer shows whether the server knows ranges, and the size. If not, one connection brings it all.
    do {
      const count = await transfer.read(first, from);
      if (count === 0) return;
      from += count;
      yield first.subarray(0, count);
      if (count < first.length) return;
      transfer.reach = Number.isFinite(file.byteLength) ? file.byteLength : 0;
    } while (file.fetching.sequential || file.byteLength === Infinity);
    if (from < file.byteLength) ask(first);
    while (ahead.length < connections && from < file.byteLength) {
      const buffer = takeBuffer(PIECE_BYTES);
      buffers.push(buffer);
      ask(buffer);
    }
    while (ahead.length > 0) {
      const bytes = await ahead.shift()!;
      yield bytes;
      if (from < file.byteLength) ask(bytes);
    }
  } finally {
    stop.abort();
    transfer.close();
    await Promise.allSettled(ahead);
    buffers.forEach(giveBackBuffer);
  }
}

import { Buffer } from "node:buffer";
import { withBuffer } from "../engine/buffers.ts";
import { Job } from "../engine/job.ts";
import type { JobOptions } from "../engine/job_options.ts";
import { settleAll } from "../engine/limiter.ts";
import { type HashStream, pool } from "../engine/pool.ts";
import type { Source } from "../engine/source.ts";
import type { Piece } from "../engine/task.ts";
import { rawBytesAt } from "../tensor/expression.ts";

/** A range of a source that is read once. */
export interface Hashed {
  readonly source: Source;
  /** Where each of its digests starts, in ascending order. */
  readonly starts: readonly number[];
  /** Where they all end. */
  readonly end: number;
}

const SLAB_BYTES = 2 ** 22;
const SLABS_PER_RANGE = 3;

interface Reading {
  readonly row: number;
  readonly streams: readonly HashStream[];
  position: number;
  /** Settles once all slabs so far have been handed to the streams. */
  fed: Promise<unknown>;
}

/** The SHA-256 digests of ranges, in hexadecimal. One digest cannot be split, so the cores share out the digests. */
export async function hashRanges(ranges: readonly Hashed[], options: JobOptions): Promise<string[][]> {
  const expressions = ranges.map(({ source, starts, end }) => rawBytesAt(source, starts[0], end - starts[0]));
  using job = new Job({ expressions, scans: true }, options);
  await pool.ready();
  const width = Math.max(1, Math.min(pool.size, ranges.length));
  const digests: string[][] = [];
  const streams = new Set<HashStream>();

  function startReading(row: number): Reading {
    const own = ranges[row].starts.map(() => pool.openStream());
    for (const stream of own) streams.add(stream);
    return { row, streams: own, position: 0, fed: Promise.resolve() };
  }

  /** Takes turns among `width` ranges. The longest go first, so that none is left alone at the end. */
  function* chunks(): Generator<[Reading, Piece]> {
    const rows = [...ranges.keys()].sort((a, b) => expressions[a].byteLength - expressions[b].byteLength);
    const open: Reading[] = [];
    while (rows.length + open.length > 0) {
      const reading = open.length < width && rows.length > 0 ? startReading(rows.pop()!) : open.shift()!;
      const expression = expressions[reading.row];
      const start = reading.position;
      reading.position = Math.min(expression.byteLength, start + SLAB_BYTES);
      if (reading.position < expression.byteLength) open.push(reading);
      else for (const stream of reading.streams) stream.unload();
      yield [reading, { expression, start, end: reading.position, at: 0 }];
    }
  }

  try {
    await job.forEach(
      chunks(),
      Math.max(SLABS_PER_RANGE * width, job.lanes),
      ([reading, piece]) =>
        withBuffer(piece.end - piece.start, async (bytes) => {
          const { row, fed: earlier } = reading;
          const { starts } = ranges[row];
          const isEnd = piece.end === expressions[row].byteLength;
          const feed = async (stream: HashStream, i: number): Promise<void> => {
            const digest = await stream.add(bytes.subarray(Math.max(0, starts[i] - starts[0] - piece.start)), isEnd);
            if (digest) (digests[row] ??= [])[i] = Buffer.from(digest).toString("hex");
          };
          const fed = job.fill([{ pieces: [piece], bytes }]).then(() => earlier).then(() => reading.streams.map(feed));
          reading.fed = fed;
          await settleAll(await fed);
          return bytes.length;
        }),
    );
  } finally {
    for (const stream of streams) stream.close();
  }
  return digests;
}

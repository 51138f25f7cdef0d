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

interface RangeCursor {
  readonly row: number;
  readonly streams: readonly HashStream[];
  position: number;
  /** Settles once all slabs so far have been handed to the streams. */
  fed: Promise<unknown>;
}

/** The SHA-256 digests of ranges, in hexadecimal. One digest cannot be split among cores, so each gets whole ones. */
export async function hashRanges(ranges: readonly Hashed[], options: JobOptions): Promise<string[][]> {
  const expressions = ranges.map(({ source, starts, end }) => rawBytesAt(source, starts[0], end - starts[0]));
  using job = new Job({ expressions, scans: true }, options);
  await pool.ready();
  const width = Math.max(1, Math.min(pool.size, ranges.length));
  const digests = ranges.map((): string[] => []);
  const streams = new Set<HashStream>();

  function openCursor(row: number): RangeCursor {
    const own = ranges[row].starts.map(() => pool.openStream());
    for (const stream of own) streams.add(stream);
    return { row, streams: own, position: 0, fed: Promise.resolve() };
  }

  /** Takes turns among `width` ranges. The longest go first, so that none is left alone at the end. */
  function* chunks(): Generator<[RangeCursor, Piece]> {
    const rows = [...ranges.keys()].sort((a, b) => expressions[a].byteLength - expressions[b].byteLength);
    const open: RangeCursor[] = [];
    while (rows.length + open.length > 0) {
      const cursor = open.length < width && rows.length > 0 ? openCursor(rows.pop()!) : open.shift()!;
      const expression = expressions[cursor.row];
      const start = cursor.position;
      cursor.position = Math.min(expression.byteLength, start + SLAB_BYTES);
      if (cursor.position < expression.byteLength) open.push(cursor);
      else for (const stream of cursor.streams) stream.unload();
      yield [cursor, { expression, start, end: cursor.position, at: 0 }];
    }
  }

  try {
    await job.forEach(
      chunks(),
      Math.max(SLABS_PER_RANGE * width, job.lanes),
      ([cursor, piece]) =>
        withBuffer(piece.end - piece.start, async (bytes) => {
          const { row, fed: earlier } = cursor;
          const { starts } = ranges[row];
          const isEnd = piece.end === expressions[row].byteLength;
          const feed = async (stream: HashStream, i: number): Promise<void> => {
            const digest = await stream.add(bytes.subarray(Math.max(0, starts[i] - starts[0] - piece.start)), isEnd);
            if (digest) digests[row][i] = Buffer.from(digest).toString("hex");
          };
          const fed = job.fill([{ pieces: [piece], bytes }]).then(() => earlier).then(() => cursor.streams.map(feed));
          cursor.fed = fed;
          await settleAll(await fed);
          return bytes.length;
        }),
    );
  } finally {
    for (const stream of streams) stream.close();
  }
  return digests;
}

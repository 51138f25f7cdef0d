import { Buffer } from "node:buffer";
import { FILE_HOST } from "../io/files/host.ts";
import { Execution, type JobOptions } from "../model/execution.ts";
import { plainSupply, type Supply } from "../model/plan.ts";
import { type HashStream, HashThreads } from "./hash_threads.ts";

/** A range of a source that is read once. */
export interface Hashed {
  readonly source: Supply["source"];
  /** Where each of its digests starts, in ascending order. */
  readonly starts: readonly number[];
  /** Where they all end. */
  readonly end: number;
}

const SLAB_BYTES = 2 ** 22, SLABS_PER_RANGE = 3;

interface Reading {
  readonly row: number;
  readonly streams: readonly HashStream[];
  position: number;
  /** Settles once all slabs so far have been handed to the streams. */
  fed: Promise<unknown>;
}

/** The SHA-256 digests of ranges, in hexadecimal. One digest cannot be split, so the cores share out the digests. */
export async function hashRanges(ranges: readonly Hashed[], options: JobOptions): Promise<string[][]> {
  const supplies = ranges.map(({ source, starts, end }) => plainSupply("U8", source, starts[0], end - starts[0]));
  const totalBytes = supplies.reduce((sum, { byteLength }) => sum + byteLength, 0);
  using threads = new HashThreads(totalBytes), execution = new Execution(FILE_HOST, { supplies, totalBytes }, options);
  const width = Math.max(1, Math.min(threads.size, ranges.length)), digests: string[][] = [], slabs: Uint8Array[] = [];

  /** Takes turns among `width` ranges. The longest go first, so that none is left alone at the end. */
  function* tasks(): Generator<[Reading, start: number, byteLength: number]> {
    const rows = [...ranges.keys()].sort((a, b) => supplies[a].byteLength - supplies[b].byteLength),
      open: Reading[] = [];
    while (rows.length + open.length > 0) {
      const row = open.length < width ? rows.pop() : undefined;
      const reading = row === undefined
        ? open.shift()!
        : { row, streams: ranges[row].starts.map(() => threads.stream()), position: 0, fed: Promise.resolve() };
      const { byteLength } = supplies[reading.row], start = reading.position;
      reading.position = Math.min(byteLength, start + SLAB_BYTES);
      if (reading.position < byteLength) open.push(reading);
      yield [reading, start, reading.position - start];
    }
  }

  const lanes = Math.max(SLABS_PER_RANGE * width, execution.busyLanes);
  await execution.forEach(tasks(), lanes, async ([reading, start, byteLength], lane) => {
    const { row, streams, fed: earlier } = reading, supply = supplies[row];
    const slab = (slabs[lane] ??= FILE_HOST.allocate(Math.min(SLAB_BYTES, totalBytes))).subarray(0, byteLength);
    const feed = async (stream: HashStream, i: number): Promise<void> => {
      const skip = Math.max(0, ranges[row].starts[i] - supply.byteOffset - start),
        isEnd = start + byteLength === supply.byteLength;
      const digest = await stream(slab.subarray(skip), isEnd);
      if (isEnd) (digests[row] ??= [])[i] = Buffer.from(digest).toString("hex");
    };
    const fed = execution.fill([{ supply, start, byteLength, at: 0 }], slab).then(() => earlier)
      .then(() => streams.map(feed));
    reading.fed = fed;
    await Promise.all(await fed);
    return byteLength;
  });
  return digests;
}

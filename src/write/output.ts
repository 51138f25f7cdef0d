import { withBuffer } from "../engine/buffers.ts";
import { type Chunk, chunksOf, type Placement, type Segment } from "../engine/chunks.ts";
import type { Job } from "../engine/job.ts";
import type { ByteSource, Resolved, Source } from "../engine/source.ts";
import type { Piece } from "../engine/task.ts";
import { TUNING } from "../engine/tuning.ts";
import type { Layout } from "../format/header_writer.ts";
import { type Bytes, firstLeafOf, isPlain } from "../tensor/expression.ts";
import { backingFileOf, mappingOf, verifiedCopy } from "../tensor/mappings.ts";
import { detached } from "../tensor/read.ts";
import type { Sink } from "./sink.ts";
import type { Watch } from "./watch.ts";

/** A sink takes at most this much in one write. */
const WRITE_BYTES = 2 ** 22;
/** Short writes that follow each other are gathered up to this size. */
const PENDING_BYTES = 2 ** 20;
/** Shorter arrays cost less to copy together than to write one by one. */
const MIN_UNSTAGED_BYTES = 2 ** 18;
/** Bounds the memory of one save. While a chunk is being written, one more is being made. */
const MAX_LANES = 12;
const WRITING_LANES = 1;

/** The job that whole tensors are written for. */
export interface WriteContext {
  readonly job: Job;
  readonly watch: Watch;
}

/** One file that is being written. It opens at its first byte and finishes at its last, so few are open at a time. */
export class OutputFile {
  readonly #layout: Pick<Layout, "header" | "byteLength">;
  readonly #open: () => Sink;
  readonly #isOrdered: boolean;
  #sink: Sink | undefined;
  #missingBytes: number;
  #finished = false;
  #pending: { readonly bytes: Uint8Array; readonly byteOffset: number; length: number } | undefined;

  constructor(layout: Pick<Layout, "header" | "byteLength">, open: () => Sink, isOrdered: boolean) {
    this.#layout = layout;
    this.#open = open;
    this.#isOrdered = isOrdered;
    this.#missingBytes = layout.byteLength - layout.header.length;
  }

  /** The tensor bytes that it has not been given yet. */
  get missingBytes(): number {
    return this.#missingBytes;
  }

  /** Where the next byte goes, if all have come in order. */
  get position(): number {
    return this.#layout.byteLength - this.#missingBytes;
  }

  /** Writes `bytes`, which the caller may reuse afterwards. */
  async put(bytes: Uint8Array, byteOffset: number): Promise<void> {
    if (bytes.length === 0) return;
    if (mappingOf(bytes)) return await this.#putMapped(bytes, byteOffset);
    const sink = this.#sink ?? await this.#start();
    const pending = this.#pending;
    if (
      pending && (pending.byteOffset + pending.length !== byteOffset || pending.length + bytes.length > PENDING_BYTES)
    ) {
      await this.#flush();
    }
    if (bytes.length < PENDING_BYTES / 16) {
      this.#pending ??= { bytes: new Uint8Array(PENDING_BYTES), byteOffset, length: 0 };
      const gathering = this.#pending;
      gathering.bytes.set(bytes, gathering.length);
      gathering.length += bytes.length;
    } else {
      await this.#flush();
      for (let done = 0; done < bytes.length; done += WRITE_BYTES) {
        await sink.write(bytes.subarray(done, done + WRITE_BYTES), byteOffset + done);
      }
    }
    await this.#count(bytes.length);
  }

  /** Writes the tensors that come next from their sources. */
  async writeTensors(expressions: readonly Resolved[], { job, watch }: WriteContext): Promise<void> {
    const total = expressions.reduce((sum, { byteLength }) => sum + byteLength, 0);
    if (total === 0) return;
    const sink = this.#sink ?? await this.#start();
    await this.#flush();
    const { leastChunkBytes, isSequential } = job.summary;
    const chunkBytes = Math.max(TUNING.chunkBytes, leastChunkBytes);
    const placements = endToEnd(expressions, this.position);
    const chunks = isSequential && !this.#isOrdered
      ? chunksInSourceOrder([...placements], chunkBytes)
      : chunksOf(placements, chunkBytes);
    const lanes = Math.min(job.lanes + WRITING_LANES, Math.max(3, MAX_LANES * TUNING.chunkBytes / chunkBytes));
    await job.forEach(chunks, this.#isOrdered ? 1 : lanes, async ({ segments: [segment], dataBytes }) => {
      const { pieces, byteOffset, byteLength } = segment;
      if (await writeUnchanged(segment, sink)) watch.check(pieces);
      else {
        await withBuffer(byteLength, async (bytes) => {
          await job.fill([{ ...segment, bytes }]);
          watch.check(pieces);
          await sink.write(bytes, byteOffset);
        });
      }
      return dataBytes;
    });
    await this.#count(total);
  }

  /** Ends a file that has all its data. `header` fills the room that its layout has left. */
  async finish(header?: Uint8Array): Promise<void> {
    if (this.#finished) return;
    const sink = this.#sink ?? await this.#start();
    await this.#flush();
    this.#finished = true;
    if (header) await sink.write(header, 0);
    await sink.finish();
  }

  /** A mapping goes through a buffer, since its file may change or shrink while a sink holds it. */
  async #putMapped(bytes: Uint8Array, byteOffset: number): Promise<void> {
    for (let done = 0; done < bytes.length; done += TUNING.chunkBytes) {
      const byteLength = Math.min(TUNING.chunkBytes, bytes.length - done);
      await withBuffer(byteLength, (buffer) => this.put(verifiedCopy(bytes, buffer, done), byteOffset + done));
    }
  }

  async #start(): Promise<Sink> {
    this.#sink = this.#open();
    await this.#sink.write(this.#layout.header, 0);
    return this.#sink;
  }

  async #flush(): Promise<void> {
    const pending = this.#pending;
    this.#pending = undefined;
    if (pending) await this.#sink!.write(pending.bytes.subarray(0, pending.length), pending.byteOffset);
  }

  async #count(byteLength: number): Promise<void> {
    this.#missingBytes -= byteLength;
    if (this.#missingBytes === 0) await this.finish();
  }
}

function* endToEnd(expressions: readonly Resolved[], byteOffset: number): Generator<Placement> {
  for (const expression of expressions) {
    yield { expression, byteOffset };
    byteOffset += expression.byteLength;
  }
}

/** Chunks that read each source front to back, whatever order the file has. */
function* chunksInSourceOrder(placements: readonly Placement[], chunkBytes: number): Generator<Chunk> {
  const leafOf = ({ expression }: Placement): Bytes<Source> => firstLeafOf(expression);
  for (const ofSource of Map.groupBy(placements, (placement) => leafOf(placement).source).values()) {
    let run: Placement[] = [];
    let end = 0;
    for (const placement of ofSource.sort((a, b) => leafOf(a).byteOffset - leafOf(b).byteOffset)) {
      if (placement.byteOffset !== end) {
        yield* chunksOf(run, chunkBytes);
        run = [];
      }
      run.push(placement);
      end = placement.byteOffset + placement.expression.byteLength;
    }
    yield* chunksOf(run, chunkBytes);
  }
}

/** Writes a segment of long stored ranges without staging it, and returns whether it could. */
async function writeUnchanged({ pieces, byteOffset, byteLength }: Segment, sink: Sink): Promise<boolean> {
  const isLong = pieces.length === 1 || byteLength / pieces.length >= MIN_UNSTAGED_BYTES;
  const isInMemory = ({ expression }: Piece): boolean =>
    isPlain(expression) && expression.source instanceof Uint8Array && !backingFileOf(expression.source);
  if (isLong && pieces.every(isInMemory)) {
    for (const { expression, start, end, at } of pieces) {
      const { source, byteOffset: from } = expression as Bytes<Uint8Array>;
      const bytes = source.subarray(from + start, from + end);
      if (bytes.length < end - start) throw detached();
      await sink.write(bytes, byteOffset + at);
    }
    return true;
  }
  const isInFile = ({ expression }: Piece): boolean =>
    isPlain(expression) && !(expression.source instanceof Uint8Array);
  if (!isLong || !pieces.every(isInFile)) return false;
  // If one copy fails, the whole stretch is staged. That writes the earlier pieces again, to the same places.
  return pieces.every(({ expression, start, end, at }) => {
    const { source, byteOffset: from } = expression as Bytes<ByteSource>;
    const copied = sink.copy?.(source, { byteOffset: from + start, byteLength: end - start }, byteOffset + at);
    if (copied) source.verify?.();
    return copied;
  });
}

import type { Layout } from "../format/header_writer.ts";
import { type Execution, verifySources } from "./execution.ts";
import { type Chunk, chunksOf, fetchingOf, isPlain, type Placement, type Supply } from "./plan.ts";
import type { Sink } from "./sink.ts";
import type { Watch } from "./watch.ts";

const CHUNK_BYTES = 2 ** 22;
/** Short writes that follow each other are gathered up to this size. */
const PENDING_BYTES = 2 ** 20;
const MIN_LANES = 3, MAX_LANES = 12;

/** What the outputs of one writer share. */
export interface OutputContext {
  readonly ordered: boolean;
  /** One buffer per lane, made when it is first needed. */
  readonly slabs: Uint8Array[];
}

/** The job that whole tensors are written for. */
export interface Pouring {
  readonly execution: Execution;
  readonly watch: Watch;
}

/** One file that is being written. It opens at its first byte and finishes at its last, so few are open at a time. */
export class Output {
  readonly #layout: Layout;
  readonly #open: () => Sink;
  readonly #context: OutputContext;
  #sink: Sink | undefined;
  #missingBytes: number;
  #finished = false;
  #pending: { readonly bytes: Uint8Array; readonly byteOffset: number; length: number } | undefined;

  constructor(layout: Layout, open: () => Sink, context: OutputContext) {
    this.#layout = layout;
    this.#open = open;
    this.#context = context;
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
    const sink = this.#sink ?? await this.#start(), pending = this.#pending;
    if (
      pending && (pending.byteOffset + pending.length !== byteOffset || pending.length + bytes.length > PENDING_BYTES)
    ) {
      await this.#flush();
    }
    if (bytes.length < PENDING_BYTES / 16) {
      const gathering = this.#pending ??= { bytes: new Uint8Array(PENDING_BYTES), byteOffset, length: 0 };
      gathering.bytes.set(bytes, gathering.length);
      gathering.length += bytes.length;
    } else {
      await this.#flush();
      for (let done = 0; done < bytes.length; done += CHUNK_BYTES) {
        await sink.write(bytes.subarray(done, done + CHUNK_BYTES), byteOffset + done);
      }
    }
    await this.#count(bytes.length);
  }

  /** Writes the tensors that come next from their sources. */
  async pour(supplies: readonly Supply[], { execution, watch }: Pouring): Promise<void> {
    const total = supplies.reduce((sum, supply) => sum + supply.byteLength, 0);
    if (total === 0) return;
    const sink = this.#sink ?? await this.#start();
    await this.#flush();
    const lanes = this.#context.ordered ? 1 : Math.min(MAX_LANES, MIN_LANES + execution.busyLanes);
    const placements = endToEnd(supplies, this.position);
    const chunks = !this.#context.ordered && supplies.some((supply) => fetchingOf(supply)?.sequential)
      ? chunksInSourceOrder([...placements])
      : chunksOf(placements, CHUNK_BYTES);
    await execution.forEach(chunks, lanes, async (chunk, lane) => {
      if (!await writeUnchanged(chunk, sink)) {
        const { slabs } = this.#context;
        if ((slabs[lane]?.length ?? 0) < chunk.byteLength) {
          slabs[lane] = execution.host.allocate(Math.min(CHUNK_BYTES, total));
        }
        const slab = slabs[lane].subarray(0, chunk.byteLength);
        await execution.fill(chunk.pieces, slab);
        watch.check(chunk.pieces);
        await sink.write(slab, chunk.byteOffset);
      } else watch.check(chunk.pieces);
      return chunk.dataBytes;
    });
    await this.#count(total);
  }

  /** Ends a file that has all its data. */
  async finish(): Promise<void> {
    if (this.#finished) return;
    const sink = this.#sink ?? await this.#start();
    await this.#flush();
    this.#finished = true;
    await sink.finish();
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

function* endToEnd(supplies: readonly Supply[], byteOffset: number): Generator<Placement> {
  for (const supply of supplies) {
    yield { supply, byteOffset };
    byteOffset += supply.byteLength;
  }
}

/** Chunks that read each source front to back, whatever order the file has. */
function* chunksInSourceOrder(placements: readonly Placement[]): Generator<Chunk> {
  for (const ofSource of Map.groupBy(placements, ({ supply }) => supply.source).values()) {
    let run: Placement[] = [], end = 0;
    for (const placement of ofSource.sort((a, b) => a.supply.byteOffset - b.supply.byteOffset)) {
      if (placement.byteOffset !== end) {
        yield* chunksOf(run, CHUNK_BYTES);
        run = [];
      }
      run.push(placement);
      end = placement.byteOffset + placement.supply.byteLength;
    }
    yield* chunksOf(run, CHUNK_BYTES);
  }
}

/** Writes a chunk that is one stored range without staging it, and returns whether it could. */
async function writeUnchanged({ pieces, byteOffset }: Chunk, sink: Sink): Promise<boolean> {
  const [{ supply, start, byteLength }] = pieces, from = supply.byteOffset + start;
  if (pieces.length > 1 || !isPlain(supply)) return false;
  if (supply.source instanceof Uint8Array) {
    const bytes = supply.source.subarray(from, from + byteLength);
    if (bytes.length < byteLength) return false;
    await sink.write(bytes, byteOffset);
    return true;
  }
  const copied = sink.copy?.(supply.source, { byteOffset: from, byteLength }, byteOffset) ?? false;
  verifySources(pieces);
  return copied;
}

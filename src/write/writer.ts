import type { Resolved } from "../engine/source.ts";
import { explain, UsageError, UsageRangeError } from "../format/errors.ts";
import type { Declared, Layout } from "../format/header_writer.ts";
import { mustBe } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { rawBytes } from "../tensor/arrays.ts";
import { backingFileOf } from "../tensor/mappings.ts";
import { currentBytes, Tensor } from "../tensor/tensor.ts";
import { checkWholeRows, isGrowing, rowBytesOf, settleGrowing } from "./growing.ts";
import { ownValuesOf, type TensorValues } from "./nested.ts";
import { OutputFile, type WriteContext } from "./output.ts";
import type { Destination, Placed, Spool } from "./sink.ts";
import { changedMeanwhile, fingerprintOf } from "./watch.ts";

/** What was written. */
export interface Written extends Placed {
  /** The number of tensors. */
  readonly tensors: number;
  /** The size of the files together, without an index. */
  readonly byteLength: number;
}

/** Writes declared tensors chunk by chunk. Nothing appears at a path until `close` succeeds. */
export interface Writer extends AsyncDisposable {
  /** The names in the order of their bytes. A stream must get the tensors in this order; files take any. */
  readonly names: readonly string[];
  /**
   * Adds `data` to the end of a tensor: whole rows or raw bytes, if its rows are not counted yet. The memory may be reused
   * once this resolves.
   */
  write(name: string, data: TensorValues): Promise<void>;
  /** Checks that every tensor is complete, and makes the result appear. */
  close(): Promise<Written>;
  /**
   * Gives up, and leaves what was there before. Disposing of an open writer does the same, and throws if it was
   * complete.
   */
  abort(reason?: unknown): Promise<void>;
}

interface Slot {
  readonly tensor: Declared;
  readonly output: OutputFile;
  readonly byteOffset: number;
  filledBytes: number;
  /** Where the rows of a tensor wait if they follow those of another growing one. */
  spool?: Spool;
}

/** The one writer behind `save`, `createWriter` and every command. */
export class StreamingWriter implements Writer {
  readonly #layouts: readonly Layout[];
  readonly #destination: Destination;
  readonly #outputs: readonly OutputFile[];
  #madeSlots: Map<string, Slot> | undefined;
  /** Calls run one after another, awaited or not. */
  #queue: Promise<unknown> = Promise.resolve();
  #end: { readonly reason: unknown } | undefined;

  constructor(layouts: readonly Layout[], destination: Destination) {
    this.#layouts = layouts;
    this.#destination = destination;
    this.#outputs = layouts.map((layout, index) =>
      new OutputFile(layout, () => destination.open(layouts, index), destination.ordered)
    );
  }

  get names(): readonly string[] {
    return [...this.#slots.keys()];
  }

  /** A tensor that still lacks bytes. */
  get #short(): Slot | undefined {
    if (this.#outputs.every((output) => output.missingBytes === 0)) return undefined;
    return this.#slots.values().find(({ tensor, filledBytes }) =>
      isGrowing(tensor) ? filledBytes % rowBytesOf(tensor) !== 0 : filledBytes < tensor.byteLength
    );
  }

  /** Made on first use: a save of whole tensors from their sources needs none. */
  get #slots(): Map<string, Slot> {
    this.#madeSlots ??= new Map(this.#layouts.flatMap(({ header, tensors }, index) => {
      let end = header.length;
      return tensors.map((tensor): [string, Slot] => {
        const slot = isGrowing({ byteLength: end })
          ? this.#spooled(tensor)
          : { tensor, output: this.#outputs[index], byteOffset: end, filledBytes: 0 };
        end += tensor.byteLength;
        return [tensor.name, slot];
      });
    }));
    return this.#madeSlots;
  }

  write(name: string, values: TensorValues): Promise<void> {
    const before = fingerprintOfData(values);
    return this.#enqueue(async () => {
      const data = ownValuesOf(values);
      const slot = this.#slots.get(name);
      if (typeof name !== "string") throw mustBe("A tensor's name", "a string", name, "Use write(name, data).");
      if (!slot) throw new UsageRangeError(`Cannot write the tensor ${quote(name)}: it was not declared.`);
      const { dtype } = slot.tensor;
      if (data instanceof Tensor && data.dtype !== dtype) {
        throw new UsageError(
          `Cannot write ${data.dtype} to the tensor ${quote(name)}, which was declared as ${dtype}.`,
        );
      }
      const bytes = data instanceof Tensor ? currentBytes(data) : rawBytes(dtype, data);
      if (isGrowing(slot.tensor)) checkWholeRows(slot.tensor, data);
      await slot.output.put(bytes, this.#claim(slot, bytes.length));
      if (fingerprintOf(bytes) !== before) {
        backingFileOf(bytes)?.verifyInPlace();
        throw changedMeanwhile(name, "Await each write before you use its memory again.");
      }
    });
  }

  /** Writes the next whole tensors of the file `index` from their sources. */
  writeTensors(index: number, expressions: readonly Resolved[], context: WriteContext): Promise<void> {
    return this.#enqueue(() => this.#outputs[index].writeTensors(expressions, context));
  }

  close(): Promise<Written> {
    return this.#enqueue(async () => {
      const short = this.#short;
      if (short) {
        const { tensor, filledBytes } = short;
        const size = isGrowing(tensor) ? `rows of ${rowBytesOf(tensor)}` : tensor.byteLength;
        throw new UsageRangeError(
          `Cannot finish: the tensor ${quote(tensor.name)} takes ${size} bytes but got ${filledBytes}.`,
        );
      }
      const layouts: Layout[] = [];
      for (const [index, layout] of this.#layouts.entries()) {
        layouts.push(await this.#finish(layout, this.#outputs[index]));
      }
      const placed = await this.#destination.commit(layouts);
      this.#end = { reason: new UsageError("Cannot use a writer that is closed.") };
      return {
        ...placed,
        tensors: layouts.reduce((sum, file) => sum + file.tensors.length, 0),
        byteLength: layouts.reduce((sum, file) => sum + file.byteLength, 0),
      };
    });
  }

  abort(reason: unknown = new UsageError("Cannot use a writer that was aborted.")): Promise<void> {
    return this.#enqueue(() => Promise.reject(reason)).catch(() => {});
  }

  /** It cannot tell whether its block is ending with an exception, so it must not publish what it has. */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#queue;
    const wasForgotten = !this.#end && !this.#short;
    await this.abort();
    if (!wasForgotten) return;
    throw new UsageError(
      `Nothing was written to ${this.#destination.label}: the writer had all its data, but was not closed. ` +
        "Call close() to keep the result, or abort() to drop it.",
    );
  }

  #spooled(tensor: Declared): Slot {
    const open = (): Spool => {
      slot.spool = this.#destination.spool!();
      return slot.spool;
    };
    const output = new OutputFile({ header: new Uint8Array(), byteLength: Infinity }, open, false);
    const slot: Slot = { tensor, output, byteOffset: 0, filledBytes: 0 };
    return slot;
  }

  /** Ends one file, and gives its layout as it has turned out. */
  async #finish(planned: Layout, output: OutputFile): Promise<Layout> {
    if (!isGrowing(planned)) return await output.finish().then(() => planned);
    const layout = settleGrowing(planned, (name) => this.#slots.get(name)!.filledBytes);
    let end = layout.header.length;
    for (const { name, byteLength } of layout.tensors) {
      const slot = this.#slots.get(name)!;
      if (slot.output === output) {
        end += byteLength;
        continue;
      }
      await slot.output.finish();
      for await (const bytes of slot.spool!.read()) {
        await output.put(bytes, end);
        end += bytes.length;
      }
      await slot.spool!.remove();
    }
    await output.finish(layout.header);
    return layout;
  }

  /** Takes the next `byteLength` bytes of a slot, and returns their offset in the file. */
  #claim(slot: Slot, byteLength: number): number {
    const { tensor, filledBytes } = slot;
    const byteOffset = slot.byteOffset + filledBytes;
    if (filledBytes + byteLength > tensor.byteLength) {
      throw new UsageRangeError(
        `The tensor ${quote(tensor.name)} takes ${tensor.byteLength} bytes but got ${filledBytes + byteLength}.`,
      );
    }
    if (this.#destination.ordered && byteLength > 0 && byteOffset !== slot.output.position) {
      throw new UsageRangeError(
        `Cannot write ${quote(tensor.name)} yet: a stream needs the tensors in the order of names.`,
      );
    }
    slot.filledBytes += byteLength;
    return byteOffset;
  }

  /** Runs `step` in its turn. Any failure ends the writer and takes its output back. */
  #enqueue<T>(step: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(async () => {
      if (this.#end) throw this.#end.reason;
      try {
        return await step();
      } catch (error) {
        this.#end = { reason: explain("write", error, this.#destination) };
        for (const { spool } of this.#madeSlots?.values() ?? []) await spool?.remove();
        await this.#destination.discard(this.#end.reason);
        throw this.#end.reason;
      }
    });
    this.#queue = result.catch(() => {});
    return result;
  }
}

/** Data of the wrong kind has no fingerprint. It is refused later, when its turn to be written comes. */
function fingerprintOfData(values: TensorValues): number | undefined {
  try {
    const data = ownValuesOf(values);
    if (data instanceof Tensor) return fingerprintOf(currentBytes(data));
    if (!ArrayBuffer.isView(data)) return fingerprintOf(rawBytes("U8", data));
    return fingerprintOf(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  } catch {
    return undefined;
  }
}

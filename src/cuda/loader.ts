import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { explain, Fault, UsageError } from "../format/errors.ts";
import { checkOptions, type Known } from "../format/options.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { Allocation, type DeviceMemory } from "./allocation.ts";
import { Context } from "./context.ts";
import { type AllocationLease, DeviceTensors, leaseOf } from "./device_tensors.ts";
import { type DeviceLayout, layOut, pump } from "./pipeline.ts";
import { PinnedRing } from "./ring.ts";

/** Where on a GPU a model goes, and how to follow the job. */
export interface LoadOptions extends JobOptions {
  /**
   * Memory to fill instead of new memory. An earlier result hands its allocation over, and its tensors end. If the load
   * fails midway it gets the allocation back, to be disposed of or filled again. Other memory stays its owner's.
   */
  readonly into?: DeviceTensors | DeviceMemory;
  /** The least size of a new allocation, which leaves room for a larger model later. */
  readonly minByteLength?: number;
}

const LOAD_OPTIONS: Known<LoadOptions> = { ...JOB_OPTIONS, into: true, minByteLength: true };

/** What a loader must give back to the driver. */
interface DriverResources {
  readonly context: Context;
  ring?: PinnedRing;
}

function release({ ring, context }: DriverResources): void {
  ring?.[Symbol.dispose]();
  context[Symbol.dispose]();
}

/** Keeps the slabs of a dropped loader alive until they are unpinned. The driver must never hold freed pages. */
const dropped = new FinalizationRegistry(release);

/** Options of {@linkcode loadToDevice}. */
export interface LoadToDeviceOptions extends LoadOptions {
  /** The number of the GPU: by default that of `into`, or 0. */
  readonly device?: number;
}

/**
 * Loads models to one GPU, and keeps its pinned memory between them.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * using loader = new DeviceLoader(0);
 * using first = await loader.load(open("step-1000"));
 * using second = await loader.load(open("step-2000"), { into: first });
 * ```
 */
export class DeviceLoader implements Disposable {
  readonly #held: DriverResources;
  /** Loads share the ring, so they run one after another. */
  #queue: Promise<unknown> = Promise.resolve();
  /** The loads under way, and the caller. The last one to leave frees the ring. */
  #users = 1;
  #disposed = false;

  /** Throws `cuda-unavailable` if there is no such device. */
  constructor(device = 0) {
    this.#held = { context: new Context(device) };
    dropped.register(this, this.#held, this);
  }

  /** Copies a model or a selection to the GPU, in constant host memory. */
  async load(model: ModelSource, options: LoadOptions = {}): Promise<DeviceTensors> {
    checkOptions("load()", options, LOAD_OPTIONS);
    if (this.#disposed) throw new UsageError("Cannot use a loader that was disposed of.");
    const { label, path } = contentsOf(model).catalog;
    this.#users++;
    try {
      const layout = layOut(model);
      const turn = this.#queue.then(() => this.#fill(layout, options));
      this.#queue = turn.catch(() => {});
      const allocation = await turn;
      const byName = new Map(layout.tensors.map((tensor) => [tensor.name, tensor]));
      return new DeviceTensors(model.keys().map((name) => byName.get(name)!), allocation);
    } catch (error) {
      throw explain("load", error, { label: `${label} to the GPU`, path });
    } finally {
      this.#leave();
    }
  }

  /** Frees the pinned memory, once the loads under way have ended. What was loaded stays valid. */
  dispose(): void {
    if (this.#disposed) return;
    this.#disposed = true;
    this.#leave();
  }

  /** Frees the pinned memory at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.dispose();
  }

  #leave(): void {
    if (--this.#users > 0) return;
    dropped.unregister(this);
    release(this.#held);
  }

  async #fill(layout: DeviceLayout, options: LoadOptions): Promise<Allocation> {
    options.signal?.throwIfAborted();
    const { into, minByteLength = 0 } = options;
    this.#held.ring ??= new PinnedRing(this.#held.context);
    const { ring } = this.#held;
    if (into && into.byteLength < layout.byteLength) {
      throw new Fault(
        "out-of-memory",
        `it needs ${layout.byteLength} bytes, and the memory to fill has ${into.byteLength}.`,
      );
    }
    // Kernels may still be reading the old weights.
    if (into) this.#held.context.enter((cuda) => cuda.call("cuCtxSynchronize"));
    const former = into instanceof DeviceTensors ? leaseOf(into) : undefined;
    const allocation = former ? this.#takeOver(former) : new Allocation(
      this.#held.context.index,
      into as DeviceMemory | undefined ?? Math.max(layout.byteLength, Math.ceil(minByteLength) || 0),
    );
    try {
      await pump(layout, ring.toward(allocation.address), options);
      ring.finish();
      return allocation;
    } catch (error) {
      ring.settle();
      if (former && former.ended !== "disposed of") former.allocation = allocation;
      else allocation[Symbol.dispose]();
      throw error;
    }
  }

  #takeOver(former: AllocationLease): Allocation {
    const { allocation } = former;
    const { index } = this.#held.context;
    if (!allocation) throw new UsageError(`Cannot load into memory that was ${former.ended}.`);
    if (allocation.context.index !== index) {
      throw new UsageError(`Cannot load to device ${index} into memory of device ${allocation.context.index}.`);
    }
    former.allocation = undefined;
    former.ended = "overwritten by a later load";
    return allocation;
  }
}

/**
 * Copies a model or a selection to a GPU, in constant host memory.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * using weights = await loadToDevice(open("gpt2").select({ dtype: "F16" }), { device: 0 });
 * const { pointer, dtype, shape } = weights.get("wte.weight")!;
 * ```
 */
export async function loadToDevice(model: ModelSource, options: LoadToDeviceOptions = {}): Promise<DeviceTensors> {
  checkOptions("loadToDevice()", options, { ...LOAD_OPTIONS, device: true });
  contentsOf(model);
  const { device, ...rest } = options;
  const { into } = rest;
  using loader = new DeviceLoader(device ?? (into instanceof DeviceTensors ? into.device : 0));
  return await loader.load(model, rest);
}

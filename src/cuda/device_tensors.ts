import type { ByteSource } from "../engine/source.ts";
import type { Dtype } from "../format/dtype.ts";
import { explain, UsageError } from "../format/errors.ts";
import { type Description, frozenShape } from "../format/shape.ts";
import { quote } from "../format/text.ts";
import { allocateFor, type PlannedRead } from "../listing/read.ts";
import { modelOver } from "../model/in_memory.ts";
import type { ModelSource } from "../model/model_source.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";
import type { Allocation, DeviceMemory } from "./allocation.ts";

/** The hold that the tensors of one load have on their allocation. It ends when that is freed, or filled again. */
export class AllocationLease {
  /** Absent once it is freed, and while a later load has it. */
  allocation: Allocation | undefined;
  /** Why the tensors may not be used any more. */
  ended: "disposed of" | "overwritten by a later load" | undefined;

  constructor(allocation: Allocation) {
    this.allocation = allocation;
  }

  /** The allocation, if the tensors are still in it. */
  current(what: string): Allocation {
    if (this.ended) throw new UsageError(`Cannot use ${what}: its device memory was ${this.ended}.`);
    return this.allocation!;
  }
}

/** A tensor in a GPU's memory. It lives as long as the {@linkcode DeviceTensors} that it belongs to. */
export class DeviceTensor implements Description, DeviceMemory {
  /** The element type. */
  readonly dtype: Dtype;
  /** Elements per axis, outermost first. */
  readonly shape: readonly number[];
  /** The size of its bytes. */
  readonly byteLength: number;
  readonly #name: string;
  readonly #byteOffset: number;
  readonly #lease: AllocationLease;

  /** @ignore */
  constructor({ name, expression, byteOffset }: PlannedRead, lease: AllocationLease) {
    this.dtype = expression.dtype;
    this.shape = frozenShape(expression.shape);
    this.byteLength = expression.byteLength;
    this.#name = name;
    this.#byteOffset = byteOffset;
    this.#lease = lease;
  }

  /** Its `CUdeviceptr`: a multiple of 256, and good for any library that uses the device's primary context. */
  get pointer(): bigint {
    return BigInt(this.#allocation().address + this.#byteOffset);
  }

  /** Copies it back. */
  toHost(): Tensor {
    const allocation = this.#allocation();
    try {
      const bytes = allocateFor(this.#name, this.byteLength);
      allocation.readInto(bytes, this.#byteOffset);
      return adopt(this.dtype, this.shape, bytes);
    } catch (error) {
      throw explain("copy from the device", error);
    }
  }

  #allocation(): Allocation {
    return this.#lease.current(`the tensor ${quote(this.#name)}`);
  }
}

const leases = new WeakMap<DeviceTensors, AllocationLease>();

/** The lease of `tensors`, for a load that takes their memory over. */
export function leaseOf(tensors: DeviceTensors): AllocationLease {
  return leases.get(tensors)!;
}

/** A model on a GPU, by name. Only `dispose` frees its one allocation, since other code may hold its pointers. */
export class DeviceTensors extends Map<string, DeviceTensor> implements Disposable {
  /** The number of its GPU. */
  readonly device: number;
  /** The size of its allocation, which a later load may fill. */
  readonly byteLength: number;

  /** @ignore */
  constructor(tensors: Iterable<PlannedRead>, allocation: Allocation) {
    super();
    const lease = new AllocationLease(allocation);
    leases.set(this, lease);
    this.device = allocation.context.index;
    this.byteLength = allocation.byteLength;
    for (const tensor of tensors) this.set(tensor.name, new DeviceTensor(tensor, lease));
  }

  /** The tensors as they are on the device, for `save`, `diff` or `statistics` to read in constant memory. */
  asModel(): ModelSource {
    const label = `the model on device ${this.device}`;
    const lease = leaseOf(this);
    const { address } = lease.current(label);
    const readIntoSync = (target: Uint8Array, at: number): void => lease.current(label).readInto(target, at);
    const source: ByteSource = {
      byteLength: this.byteLength,
      fetching: { maxGapBytes: 2 ** 18, asyncOnly: false },
      readIntoSync,
      readInto: (target, at) => Promise.try(readIntoSync, target, at),
    };
    return modelOver(
      label,
      source,
      Array.from(this, ([name, { dtype, shape, byteLength, pointer }]) => (
        { name, dtype, shape, byteLength, byteOffset: Number(pointer) - address }
      )),
    );
  }

  /** Frees the memory. Its tensors throw from then on. */
  dispose(): void {
    const lease = leaseOf(this);
    lease.allocation?.[Symbol.dispose]();
    lease.allocation = undefined;
    lease.ended = "disposed of";
  }

  /** Frees the memory at the end of a `using` block. */
  [Symbol.dispose](): void {
    this.dispose();
  }
}

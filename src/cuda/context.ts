import { type Driver, driver, OutParameter, unavailable } from "../../ffi/cuda.ts";
import { TensorfileError, UsageRangeError } from "../format/errors.ts";

/** One GPU. */
export interface DeviceInfo {
  /** Its number, for the `device` option. */
  readonly index: number;
  /** As `nvidia-smi` shows it. */
  readonly name: string;
  /** Its memory. */
  readonly totalBytes: number;
  /** How much of that is free. */
  readonly freeBytes: number;
  /** Why this process cannot use it now, as when it is full or exclusive to another. `freeBytes` is then 0. */
  readonly unavailable?: string;
}

/** A hold on a device's primary context, which the runtime API and so every other CUDA library use too. */
export class Context implements Disposable {
  readonly index: number;
  readonly #cuda: Driver = driver();
  readonly #device: number;
  readonly #handle: number;

  constructor(index: number) {
    if (!Number.isInteger(index) || index < 0) {
      throw new UsageRangeError(`A device is a whole number from 0, not ${index}.`);
    }
    const count = this.#cuda.make("cuDeviceGetCount");
    if (index >= count) throw unavailable(`there is no device ${index}: the driver sees ${count}.`);
    this.index = index;
    this.#device = this.#cuda.make("cuDeviceGet", index);
    this.#handle = this.#cuda.make("cuDevicePrimaryCtxRetain", this.#device);
  }

  /** Makes calls in this context, and then leaves the thread's current one as it was. `use` must not await. */
  enter<T>(use: (cuda: Driver) => T): T {
    this.#cuda.call("cuCtxPushCurrent_v2", this.#handle);
    try {
      return use(this.#cuda);
    } finally {
      this.#cuda.attempt("cuCtxPopCurrent_v2", new OutParameter().bytes);
    }
  }

  /** Like `enter`, for giving things back. It never throws: that would hide the failure that is being cleaned up. */
  cleanUp(use: (cuda: Driver) => void): void {
    const entered = this.#cuda.attempt("cuCtxPushCurrent_v2", this.#handle) === 0;
    use(this.#cuda);
    if (entered) this.#cuda.attempt("cuCtxPopCurrent_v2", new OutParameter().bytes);
  }

  describe(): DeviceInfo {
    const total = new OutParameter();
    const freeBytes = this.enter((cuda) => cuda.make("cuMemGetInfo_v2", total.bytes));
    return { index: this.index, name: this.#cuda.deviceName(this.#device), totalBytes: total.value, freeBytes };
  }

  [Symbol.dispose](): void {
    this.#cuda.attempt("cuDevicePrimaryCtxRelease_v2", this.#device);
  }
}

/** Lists the GPUs. Throws `cuda-unavailable` if there is no driver or no device. */
export function devices(): DeviceInfo[] {
  const cuda = driver();
  const length = cuda.make("cuDeviceGetCount");
  if (length === 0) throw unavailable("the driver sees no device.");
  return Array.from({ length }, (_, index) => {
    try {
      using context = new Context(index);
      return context.describe();
    } catch (error) {
      if (!(error instanceof TensorfileError)) throw error;
      // The free memory takes a context, which needs some memory itself. The rest does not.
      const device = cuda.make("cuDeviceGet", index);
      const totalBytes = cuda.make("cuDeviceTotalMem_v2", device);
      return { index, name: cuda.deviceName(device), totalBytes, freeBytes: 0, unavailable: error.message };
    }
  });
}

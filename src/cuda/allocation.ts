import { CUDA_ERROR_OUT_OF_MEMORY, OutParameter } from "../../ffi/cuda.ts";
import { Fault, UsageRangeError } from "../format/errors.ts";
import { Context } from "./context.ts";
import { DEVICE_ALIGNMENT } from "./pipeline.ts";

/** Device memory that something else owns, such as a buffer of another CUDA library. */
export interface DeviceMemory {
  /** Its address in the device's primary context: a multiple of 256. */
  readonly pointer: bigint;
  /** Its size. */
  readonly byteLength: number;
}

/** One range of device memory. It keeps its context alive. */
export class Allocation implements Disposable {
  readonly context: Context;
  readonly address: number;
  readonly byteLength: number;
  readonly #owned: boolean;

  /** Takes so many new bytes, or borrows memory. Throws a `Fault`. */
  constructor(device: number, memory: number | DeviceMemory) {
    this.#owned = typeof memory === "number";
    this.byteLength = typeof memory === "number" ? Math.max(memory, DEVICE_ALIGNMENT) : memory.byteLength;
    this.context = new Context(device);
    try {
      this.address = typeof memory === "number" ? this.#allocate() : addressOf(memory);
    } catch (error) {
      this.context[Symbol.dispose]();
      throw error;
    }
  }

  /** Fills `target` from `byteOffset`. */
  readInto(target: Uint8Array, byteOffset: number): void {
    if (target.length === 0) return;
    this.context.enter((cuda) => cuda.call("cuMemcpyDtoH_v2", target, this.address + byteOffset, target.length));
  }

  [Symbol.dispose](): void {
    if (this.#owned) this.context.cleanUp((cuda) => cuda.attempt("cuMemFree_v2", this.address));
    this.context[Symbol.dispose]();
  }

  #allocate(): number {
    const { context, byteLength } = this;
    const { index, name, freeBytes, totalBytes } = context.describe();
    const address = new OutParameter();
    const status = byteLength > freeBytes ? undefined : context.enter((cuda) => {
      const status = cuda.attempt("cuMemAlloc_v2", address.bytes, byteLength);
      if (status !== CUDA_ERROR_OUT_OF_MEMORY) cuda.check("cuMemAlloc_v2", status);
      return status;
    });
    if (status === 0) return address.value;
    throw new Fault(
      "out-of-memory",
      `it needs ${byteLength} bytes, and device ${index} (${name}) has ${freeBytes} of ${totalBytes} free` +
        `${status ? ", but gave CUDA_ERROR_OUT_OF_MEMORY" : ""}. Cast it to a smaller dtype, or split it by rank.`,
    );
  }
}

function addressOf({ pointer, byteLength }: DeviceMemory): number {
  const address = Number(pointer);
  if (address > 0 && Number.isSafeInteger(address) && address % DEVICE_ALIGNMENT === 0 && byteLength >= 0) {
    return address;
  }
  throw new UsageRangeError(
    `The option into needs a byteLength, and a pointer that is a multiple of ${DEVICE_ALIGNMENT}.`,
  );
}

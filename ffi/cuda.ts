import { TensorfileError } from "../src/format/errors.ts";
import { addressOf, type Native, native } from "./libc.ts";
import type { Library } from "./runtime.ts";

/** The names are those that cuda.h's macros give. The ones without `_v2` still load, and take 32-bit sizes. */
export const CUDA_SYMBOLS = {
  cuInit: { parameters: ["u32"], result: "i32" },
  cuGetErrorName: { parameters: ["i32", "usize"], result: "i32" },
  cuDeviceGetCount: { parameters: ["usize"], result: "i32" },
  cuDeviceGet: { parameters: ["usize", "i32"], result: "i32" },
  cuDeviceGetName: { parameters: ["usize", "i32", "i32"], result: "i32" },
  cuDeviceTotalMem_v2: { parameters: ["usize", "i32"], result: "i32" },
  cuDevicePrimaryCtxRetain: { parameters: ["usize", "i32"], result: "i32" },
  cuDevicePrimaryCtxRelease_v2: { parameters: ["i32"], result: "i32" },
  cuCtxPushCurrent_v2: { parameters: ["usize"], result: "i32" },
  cuCtxPopCurrent_v2: { parameters: ["usize"], result: "i32" },
  cuCtxSynchronize: { parameters: [], result: "i32" },
  cuMemGetInfo_v2: { parameters: ["usize", "usize"], result: "i32" },
  cuMemAlloc_v2: { parameters: ["usize", "usize"], result: "i32" },
  cuMemFree_v2: { parameters: ["usize"], result: "i32" },
  cuMemHostRegister_v2: { parameters: ["usize", "usize", "u32"], result: "i32" },
  cuMemHostUnregister: { parameters: ["usize"], result: "i32" },
  cuMemcpyHtoDAsync_v2: { parameters: ["usize", "usize", "usize", "usize"], result: "i32" },
  cuMemcpyDtoH_v2: { parameters: ["usize", "usize", "usize"], result: "i32" },
  cuStreamCreate: { parameters: ["usize", "u32"], result: "i32" },
  cuStreamSynchronize: { parameters: ["usize"], result: "i32" },
  cuStreamDestroy_v2: { parameters: ["usize"], result: "i32" },
  cuEventCreate: { parameters: ["usize", "u32"], result: "i32" },
  cuEventRecord: { parameters: ["usize", "usize"], result: "i32" },
  cuEventQuery: { parameters: ["usize"], result: "i32" },
  cuEventSynchronize: { parameters: ["usize"], result: "i32" },
  cuEventDestroy_v2: { parameters: ["usize"], result: "i32" },
} as const;

/** Constants of cuda.h. */
export const CUDA_ERROR_INVALID_VALUE = 1;
export const CUDA_ERROR_OUT_OF_MEMORY = 2;
export const CUDA_ERROR_OPERATING_SYSTEM = 304;
export const CUDA_ERROR_NOT_READY = 600;
export const CUDA_ERROR_NOT_PERMITTED = 800;
export const CUDA_ERROR_NOT_SUPPORTED = 801;
export const CU_STREAM_NON_BLOCKING = 1;
export const CU_EVENT_DISABLE_TIMING = 2;

/** The name of a driver call. */
export type CudaCall = keyof typeof CUDA_SYMBOLS;
/** A number or a handle, or host memory, which the caller keeps alive for as long as the driver uses it. */
export type CudaArgument = number | Uint8Array;

const LIBRARY = "libcuda.so.1";
const MAX_NAME_BYTES = 256;

/** The CUDA driver. Handles and device addresses lie below 2^53, so they travel as numbers. */
export class Driver {
  readonly #libc: Native;
  readonly #calls: Partial<Record<CudaCall, Library<typeof CUDA_SYMBOLS>[CudaCall]>> = {};

  /** Throws if there is no library. Each call is bound when it is first made, since a job needs only some. */
  constructor(libc: Native) {
    this.#libc = libc;
    this.#bind("cuInit");
  }

  #bind(name: CudaCall): Library<typeof CUDA_SYMBOLS>[CudaCall] {
    this.#calls[name] ??= this.#libc.runtime.load(LIBRARY, { [name]: CUDA_SYMBOLS[name] })[name];
    return this.#calls[name];
  }

  /** Makes a call and returns its status. */
  attempt(name: CudaCall, ...values: CudaArgument[]): number {
    const numbers = values.map((value) => typeof value === "number" ? value : addressOf(this.#libc, value));
    return Number(this.#bind(name)(...numbers));
  }

  /** Makes a call that must succeed. */
  call(name: CudaCall, ...values: CudaArgument[]): void {
    this.check(name, this.attempt(name, ...values));
  }

  /** Makes a call whose first parameter is where its result goes. */
  make(name: CudaCall, ...values: CudaArgument[]): number {
    const result = new OutParameter();
    this.call(name, result.bytes, ...values);
    return result.value;
  }

  /** Throws `cuda-error` unless `status` is success. */
  check(name: CudaCall, status: number): void {
    if (status === 0) return;
    throw new TensorfileError("cuda-error", `The CUDA driver failed: ${name} gave ${this.nameOf(status)}.`);
  }

  /** A status as cuda.h spells it. */
  nameOf(status: number): string {
    const text = new OutParameter();
    if (this.attempt("cuGetErrorName", status, text.bytes) !== 0) return `the unknown error ${status}`;
    return untilNul(this.#libc.runtime.borrow(text.value, MAX_NAME_BYTES));
  }

  deviceName(device: number): string {
    const name = new Uint8Array(new ArrayBuffer(MAX_NAME_BYTES));
    this.call("cuDeviceGetName", name, name.length, device);
    return untilNul(name);
  }
}

/** Room for an integer or a handle that the driver writes. */
export class OutParameter {
  readonly bytes: Uint8Array = new Uint8Array(new ArrayBuffer(8));

  get value(): number {
    return Number(new BigUint64Array(this.bytes.buffer)[0]);
  }
}

/** Byte by byte, since nothing says that memory goes on past the NUL. */
function untilNul(bytes: Uint8Array): string {
  return new TextDecoder().decode(bytes.subarray(0, bytes.findIndex((byte) => byte === 0)));
}

/** The error for a machine on which CUDA cannot be used. */
export function unavailable(reason: string, cause?: unknown): TensorfileError {
  return new TensorfileError("cuda-unavailable", `Cannot use CUDA: ${reason}`, cause ? { cause } : undefined);
}

let loaded: Driver | undefined;

/** Loads and starts the driver on first use. Throws `cuda-unavailable`. */
export function driver(): Driver {
  if (loaded) return loaded;
  const libc = native();
  if (!libc) throw unavailable("it needs FFI, which takes Linux, and Bun, Node 26, or Deno with a bare --allow-ffi.");
  let started: Driver;
  try {
    started = new Driver(libc);
  } catch (error) {
    throw unavailable(
      `${LIBRARY} could not be loaded. Install NVIDIA's driver, or give the container a GPU. No toolkit is needed.`,
      error,
    );
  }
  const status = started.attempt("cuInit", 0);
  if (status !== 0) {
    throw unavailable(`cuInit gave ${started.nameOf(status)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.`);
  }
  loaded = started;
  return started;
}

import {
  CU_EVENT_DISABLE_TIMING,
  CU_STREAM_NON_BLOCKING,
  CUDA_ERROR_INVALID_VALUE,
  CUDA_ERROR_NOT_PERMITTED,
  CUDA_ERROR_NOT_READY,
  CUDA_ERROR_NOT_SUPPORTED,
  CUDA_ERROR_OPERATING_SYSTEM,
  CUDA_ERROR_OUT_OF_MEMORY,
  type Driver,
} from "../../ffi/cuda.ts";
import { allocate } from "../../ffi/mapping.ts";
import { ioLanes } from "../engine/tuning.ts";
import type { Context } from "./context.ts";
import { type Ring, SLAB_BYTES } from "./pipeline.ts";

/** Slabs beyond the readers' own, so that copies are queued while every reader is at work. */
const SPARE_SLABS = 4;

/** A platform or a limit does not allow pinning. The driver then stages each copy itself, which is only slower. */
const CANNOT_PIN: readonly number[] = [
  CUDA_ERROR_INVALID_VALUE,
  CUDA_ERROR_OUT_OF_MEMORY,
  CUDA_ERROR_OPERATING_SYSTEM,
  CUDA_ERROR_NOT_PERMITTED,
  CUDA_ERROR_NOT_SUPPORTED,
];

/** Pinned memory, and the event that marks the end of its latest copy. */
interface PinnedSlab {
  readonly bytes: Uint8Array;
  readonly event: number;
  readonly isPinned: boolean;
}

/** Pinned slabs and the stream that empties them. A slab is made only when all others are busy. */
export class PinnedRing implements Disposable {
  readonly #context: Context;
  readonly #stream: number;
  readonly #slabs: PinnedSlab[] = [];
  /** In the order of their copies, which may still be running. */
  readonly #idle: PinnedSlab[] = [];

  constructor(context: Context) {
    this.#context = context;
    this.#stream = context.enter((cuda) => cuda.make("cuStreamCreate", CU_STREAM_NON_BLOCKING));
  }

  /** The ring as it copies to the device memory at `address`. */
  toward(address: number): Ring<PinnedSlab> {
    const lanes = ioLanes();
    return {
      lanes,
      take: () => this.#context.enter((cuda) => this.#take(cuda, lanes + SPARE_SLABS)),
      send: ({ event }, bytes, byteOffset) =>
        this.#context.enter((cuda) => {
          cuda.call("cuMemcpyHtoDAsync_v2", address + byteOffset, bytes, bytes.length, this.#stream);
          cuda.call("cuEventRecord", event, this.#stream);
        }),
      giveBack: (slab) => void this.#idle.push(slab),
    };
  }

  /** Waits until every copy has landed. */
  finish(): void {
    this.#context.enter((cuda) => cuda.call("cuStreamSynchronize", this.#stream));
  }

  /** Like `finish`, after a failure. */
  settle(): void {
    this.#context.cleanUp((cuda) => {
      if (cuda.attempt("cuStreamSynchronize", this.#stream) !== 0) cuda.attempt("cuCtxSynchronize");
    });
  }

  /** Only for a ring with no copy under way. */
  [Symbol.dispose](): void {
    this.#context.cleanUp((cuda) => {
      for (const { bytes, event, isPinned } of this.#slabs.splice(0)) {
        cuda.attempt("cuEventDestroy_v2", event);
        if (isPinned) cuda.attempt("cuMemHostUnregister", bytes);
      }
      cuda.attempt("cuStreamDestroy_v2", this.#stream);
    });
    this.#idle.length = 0;
  }

  #take(cuda: Driver, maxSlabs: number): PinnedSlab {
    const oldest = this.#idle.at(0);
    const isFull = this.#slabs.length >= maxSlabs;
    if (!oldest) return this.#grow(cuda);
    const wait = isFull ? "cuEventSynchronize" : "cuEventQuery";
    const status = cuda.attempt(wait, oldest.event);
    if (status === CUDA_ERROR_NOT_READY) return this.#grow(cuda);
    cuda.check(wait, status);
    return this.#idle.shift()!;
  }

  /** The memory is the engine's, not the driver's, so that no view of it can outlive it. */
  #grow(cuda: Driver): PinnedSlab {
    const bytes = allocate(SLAB_BYTES);
    const event = cuda.make("cuEventCreate", CU_EVENT_DISABLE_TIMING);
    const status = cuda.attempt("cuMemHostRegister_v2", bytes, bytes.length, 0);
    if (status !== 0 && !CANNOT_PIN.includes(status)) {
      cuda.attempt("cuEventDestroy_v2", event);
      cuda.check("cuMemHostRegister_v2", status);
    }
    this.#slabs.push({ bytes, event, isPinned: status === 0 });
    return this.#slabs.at(-1)!;
  }
}

// The host half of a load: a model's plan, cut into slabs that parallel readers fill.
import { PAGE_BYTES } from "../engine/buffers.ts";
import { chunksOf } from "../engine/chunks.ts";
import { Job } from "../engine/job.ts";
import type { JobOptions } from "../engine/job_options.ts";
import { roundUp } from "../format/shape.ts";
import { type PlannedRead, planReads } from "../listing/read.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { isPlain } from "../tensor/expression.ts";

/** What `cudaMalloc` promises, and so what kernels assume. */
export const DEVICE_ALIGNMENT = 256;
/** At 55 GB/s a slab crosses in 0.3 ms, which leaves the main thread time to hand the next one out. */
export const SLAB_BYTES = 2 ** 24;
/** Each slab is one call of the driver, so many small tensors share one. */
const SLAB_PIECES = 4096;

/** Staging memory that is used in turn. */
export interface Ring<Slab extends { readonly bytes: Uint8Array }> {
  /** How many slabs may be out at a time. */
  readonly lanes: number;
  /** A slab of `SLAB_BYTES` that nothing is reading any more. */
  take(): Slab;
  /** Starts to move `bytes`, a part of `slab`, to their place in the model's layout. */
  send(slab: Slab, bytes: Uint8Array, byteOffset: number): void;
  giveBack(slab: Slab): void;
}

/** A model's tensors side by side in the order of their bytes, so that small ones travel together. */
export interface DeviceLayout {
  readonly tensors: readonly PlannedRead[];
  readonly byteLength: number;
}

/** Places the tensors of `model`, as they are now. */
export function layOut(model: ModelSource): DeviceLayout {
  const { catalog, parts } = contentsOf(model);
  const tensors = planReads(parts, catalog.files);
  let byteLength = 0;
  for (const tensor of tensors) {
    tensor.byteOffset = byteLength;
    byteLength += roundUp(tensor.expression.byteLength, DEVICE_ALIGNMENT);
  }
  return { tensors, byteLength };
}

/** Sends every byte of `layout` through `ring`. When it settles, no reader writes to a slab any more. */
export async function pump<Slab extends { readonly bytes: Uint8Array }>(
  { tensors }: DeviceLayout,
  ring: Ring<Slab>,
  options: JobOptions,
): Promise<void> {
  using job = new Job({ expressions: tensors.map(({ expression }) => expression) }, options);
  await job.forEach(
    chunksOf(tensors, SLAB_BYTES - PAGE_BYTES, SLAB_PIECES),
    ring.lanes,
    async ({ segments: [segment], dataBytes }) => {
      const slab = ring.take();
      const { pieces, byteOffset, byteLength } = segment;
      const [{ expression, start }] = pieces;
      try {
        // At the same place within a page as in the file, cold bytes come straight from the disk.
        const phase = isPlain(expression) ? (expression.byteOffset + start) % PAGE_BYTES : 0;
        const bytes = slab.bytes.subarray(phase, phase + byteLength);
        await job.fill([{ ...segment, bytes }]);
        ring.send(slab, bytes, byteOffset);
      } finally {
        ring.giveBack(slab);
      }
      return dataBytes;
    },
  );
}

import { stepOf } from "../engine/chunks.ts";
import { Job } from "../engine/job.ts";
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { FACTS } from "../format/dtype.ts";
import { explain } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { roundUp } from "../format/shape.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { resolveValues } from "../model/weights.ts";
import { adopt, type Tensor } from "../tensor/tensor.ts";

/** A multiple of 4, so that a cut falls on a byte in every dtype. */
const PIECE_ELEMENTS = 2 ** 21;

/**
 * Reads one tensor of any size in constant memory, as copies with one axis, in row-major order. A quantized weight gives
 * its codes as they are stored.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 *
 * let nans = 0;
 * for await (const piece of readPieces(open("gpt2"), "wte.weight")) nans += piece.stats().nans;
 * ```
 */
export async function* readPieces(model: ModelSource, name: string, options: JobOptions = {}): AsyncGenerator<Tensor> {
  checkOptions("readPieces()", options, JOB_OPTIONS);
  const { catalog, parts } = contentsOf(model);
  const expression = resolveValues(parts.get(model.info(name).name)!, catalog);
  const { dtype, byteLength } = expression;
  const elementBytes = FACTS[dtype].bits / 8;
  const step = roundUp(stepOf(expression, PIECE_ELEMENTS * elementBytes), 4 * elementBytes);
  try {
    using job = new Job({ expressions: [expression], waitsForCaller: true }, options);
    for (let start = 0; start < byteLength; start += step) {
      const end = Math.min(byteLength, start + step);
      const bytes = new Uint8Array(end - start);
      await job.fill([{ pieces: [{ expression, start, end, at: 0 }], bytes }]);
      job.advance(bytes.length);
      yield adopt(dtype, [bytes.length / elementBytes], bytes);
    }
  } catch (error) {
    throw explain("read", error, catalog);
  }
}

import process from "node:process";
import { JOB_OPTIONS, jobOf, type JobOptions } from "../engine/job_options.ts";
import { TensorfileError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { quoteSome } from "../format/text.ts";
import { modelOver } from "../model/in_memory.ts";
import type { ModelSource } from "../model/model_source.ts";
import { diff } from "./diff.ts";

/** Options of {@linkcode timeLoad}. */
export interface TimeLoadOptions extends JobOptions {
  /** The number of a GPU. Without it, the model goes to host memory. */
  readonly device?: number;
  /** Reads every byte back afterwards, and throws `load-mismatch` unless it equals the model's. */
  readonly check?: boolean;
}

/** What a load took. */
export interface LoadTiming {
  /** The number of tensors. */
  readonly tensors: number;
  /** The size of their data. */
  readonly byteLength: number;
  /** The time of the load, without the start of the driver and without the check. */
  readonly seconds: number;
  /** The most host memory that the process has held so far. */
  readonly peakHostBytes: number;
  /** The size of the allocation on the GPU. */
  readonly deviceBytes?: number;
}

/** Loads a model, measures that, and lets it go. */
export async function timeLoad(model: ModelSource, options: TimeLoadOptions = {}): Promise<LoadTiming> {
  checkOptions("timeLoad()", options, { ...JOB_OPTIONS, device: true, check: true });
  const { device, check } = options;
  const job = jobOf(options);
  using loader = device === undefined ? undefined : new (await import("../cuda/mod.ts")).DeviceLoader(device);
  const start = performance.now();
  using onDevice = await loader?.load(model, job);
  const onHost = onDevice ? [] : await model.read(job);
  const seconds = (performance.now() - start) / 1000;
  const peakHostBytes = 1024 * process.resourceUsage().maxRSS;
  if (check) {
    const copy = onDevice?.asModel() ??
      modelOver(
        "the loaded model",
        new Uint8Array(),
        Array.from(onHost, ([name, tensor]) => ({ ...model.info(name), byteOffset: 0, tensor })),
      );
    const names = (await diff(model, copy, job)).tensors.map(({ name }) => name);
    if (names.length > 0) {
      throw new TensorfileError("load-mismatch", `What was read back differs from the model in ${quoteSome(names)}.`);
    }
  }
  const byteLength = model.keys().reduce((sum, name) => sum + model.info(name).byteLength, 0);
  return { tensors: model.size, byteLength, seconds, peakHostBytes, deviceBytes: onDevice?.byteLength };
}

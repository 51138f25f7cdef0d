import { FILE_HOST } from "../files/host.ts";
import { toPath } from "../files/paths.ts";
import { saveInputs, type SaveOptions, type Target } from "../files/save.ts";
import { explain } from "../format/errors.ts";
import { inputsOf } from "../model/inputs.ts";
import type { SelectOptions } from "../model/select_options.ts";
import type { Saved } from "../model/write.ts";
import { type CheckpointSummary, openUnchecked } from "./checkpoint.ts";
import { chooseCheckpoint } from "./locate.ts";
import type { NamingOptions } from "./naming.ts";

/** Options of {@linkcode convert}. */
export interface ConvertOptions
  extends NamingOptions, SaveOptions, Pick<SelectOptions, "dtype" | "keep" | "saturate"> {}

/** What `convert` wrote, and what it left out. */
export interface Converted extends Saved, CheckpointSummary {}

const TURN_BYTES = 2 ** 22;

/** Writes a checkpoint as safetensors, in constant memory. Nothing appears unless every CRC is right. */
export async function convert(input: string | URL, target: Target, options: ConvertOptions = {}): Promise<Converted> {
  const path = chooseCheckpoint(toPath(input)), { model, checks } = openUnchecked(path, { ...options, mmap: false });
  const stop = new AbortController(),
    signal = AbortSignal.any([stop.signal, ...options.signal ? [options.signal] : []]);
  // The checks run while the disk is busy with the output.
  const ready = runChecks(checks, signal);
  ready.catch((error) => stop.abort(error));
  try {
    const { dtype, keep, saturate } = options, inputs = inputsOf(model.select({ dtype, keep, saturate }));
    const defaults = { metadata: { format: "pt", ...model.metadata } };
    return { ...await saveInputs(target, { ...inputs, ready }, { ...defaults, ...options, signal }), ...model.summary };
  } catch (error) {
    stop.abort();
    throw explain("convert the checkpoint", error);
  } finally {
    await ready.catch(() => {});
    model.close();
  }
}

async function runChecks(checks: Iterable<number>, signal: AbortSignal): Promise<void> {
  let sincePause = 0;
  for (const byteLength of checks) {
    if ((sincePause += byteLength) < TURN_BYTES) continue;
    sincePause = 0;
    await FILE_HOST.pause();
    signal.throwIfAborted();
  }
}

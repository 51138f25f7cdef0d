import { pause } from "../engine/turns.ts";
import { explain, Fault } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { toPath } from "../io/files/paths.ts";
import { SAVE_OPTIONS, saveInputs, type SaveOptions, type Target } from "../io/files/save.ts";
import { inputsOf } from "../model/inputs.ts";
import type { SelectOptions } from "../model/select_options.ts";
import type { Saved } from "../model/write.ts";
import { Usage } from "../readers/checkpoint/pickle.ts";
import { type CheckpointSummary, openUnchecked, type Unchecked } from "./checkpoint.ts";
import { checkIsWhole, checkNameIsWhole } from "./distributed.ts";
import { chooseCheckpoint } from "./locate.ts";
import { NAMING_OPTIONS, type NamingOptions, wrapperPrefixOf } from "./naming.ts";

/** Options of {@linkcode convert}. */
export interface ConvertOptions
  extends NamingOptions, SaveOptions, Pick<SelectOptions, "dtype" | "keep" | "saturate"> {}

/** What `convert` wrote, and what it left out. */
export interface Converted extends Saved, CheckpointSummary {
  /** What a wrapper such as `DistributedDataParallel` had put before every name, and was dropped. */
  readonly wrapperPrefix: string | undefined;
}

const TURN_BYTES = 2 ** 22;

/** Writes a checkpoint as safetensors, in constant memory. Nothing appears unless every CRC is right. */
export async function convert(input: string | URL, target: Target, options: ConvertOptions = {}): Promise<Converted> {
  checkOptions("convert()", options, { ...NAMING_OPTIONS, ...SAVE_OPTIONS, dtype: true, keep: true, saturate: true });
  const path = chooseCheckpoint(toPath(input)), { model, checks } = openWhole(path, options);
  const stop = new AbortController(),
    signal = AbortSignal.any([stop.signal, ...options.signal ? [options.signal] : []]);
  // The checks run while the disk is busy with the output.
  const ready = runChecks(checks, signal);
  ready.catch((error) => stop.abort(error));
  try {
    const { dtype, keep, saturate } = options, wrapperPrefix = wrapperPrefixOf([...model.keys()]) || undefined;
    const rename = wrapperPrefix ? (name: string): string => name.slice(wrapperPrefix.length) : undefined;
    const chosen = model.select({ dtype, keep, saturate, rename }),
      metadata = options.metadata ?? { format: "pt", ...chosen.metadata };
    const saved = await saveInputs(target, { ...inputsOf(chosen), ready }, { ...options, metadata, signal });
    return { ...saved, ...model.summary, wrapperPrefix };
  } catch (error) {
    stop.abort();
    throw explain("convert the checkpoint", error);
  } finally {
    await ready.catch(() => {});
    model.close();
  }
}

/** Opens a checkpoint that is a whole model. */
function openWhole(path: string, options: NamingOptions): Unchecked {
  let opened: Unchecked | undefined;
  try {
    checkNameIsWhole(path);
    const usage = new Usage();
    opened = openUnchecked(path, { ...options, mmap: false }, usage);
    checkIsWhole(path, opened, { usage, select: options.select });
    if (opened.model.size > 0) return opened;
    throw new Fault("unsupported-job", "it holds no tensor that could be written.");
  } catch (error) {
    opened?.model.close();
    throw explain("convert", error, path);
  }
}

async function runChecks(checks: Iterable<number>, signal: AbortSignal): Promise<void> {
  let sincePause = 0;
  for (const byteLength of checks) {
    if ((sincePause += byteLength) < TURN_BYTES) continue;
    sincePause = 0;
    await pause();
    signal.throwIfAborted();
  }
}

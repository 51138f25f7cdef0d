// Which of a checkpoint's tensors make up the model, and what they are called.
import { type Wrappers, wrappersOf } from "../architectures/wrappers.ts";
import { Fault } from "../format/errors.ts";
import type { Known } from "../format/options.ts";
import { quote, quoteSome } from "../format/text.ts";
import { adviceOf, NOT_SELECTED } from "./advice.ts";
import type { CheckpointTensor, UnsupportedTensor } from "./array.ts";
import type { ContainerEntry, LeftOut } from "./container.ts";
import { partOfCheckpoint } from "./faults.ts";

/** Which tensors of a checkpoint to take. */
export interface NamingOptions {
  /** A dotted path, such as `state_dict` or `ema.module`. Only the tensors under it are taken, and it is cut off their names. */
  readonly select?: string;
  /** Leaves out and lists a tensor that cannot be represented, instead of failing. */
  readonly skipUnsupported?: boolean;
  /** Gives the quantized tensors of a GGUF model as F32 values, which are decoded as they are read. */
  readonly dequantize?: boolean;
  /** How many ranks wrote a DCP checkpoint in safetensors, which does not record that. */
  readonly ranks?: number;
}

/** What the jobs of the library add to those options. */
export interface NamingRequest extends NamingOptions {
  /** Takes a checkpoint as it is: with the names that wrappers gave, with its optimizer, and even if it is one rank's file. */
  readonly asStored?: boolean;
  /** Leaves the state of a training run in a flat checkpoint, for a job that picks tensors by name. */
  readonly keepsTrainingState?: boolean;
  /** Whether a job is going to take a tensor. Any other need not be one that can be represented. */
  isWanted?(name: string): boolean;
}

/** The result of naming. */
export interface Naming {
  /** The path that was cut off the front of every name, if any. */
  readonly prefix: string | undefined;
  /** The containers at the top that `select` could choose between, if there are several and none was chosen. */
  readonly choices: readonly string[];
  /** If there are such choices, the paths for `select` under which the model's weights seem to be. */
  readonly suggestions: readonly string[];
  /** What a wrapper such as `DistributedDataParallel` had put before every name, if that was dropped. */
  readonly wrapperPrefix?: string;
  /** The steps that wrappers such as FSDP had put inside names, if those were dropped. */
  readonly wrapperSteps?: readonly string[];
  /** The containers with the state of a training run that were left out, if the weights lie beside them at the top. */
  readonly trainingState?: readonly string[];
  /** The tensors that were not selected, or that cannot be represented. */
  readonly skipped: readonly LeftOut[];
}

/** The names of those options. */
export const NAMING_OPTIONS: Known<NamingOptions> = {
  select: true,
  skipUnsupported: true,
  dequantize: true,
  ranks: true,
};

/** What torchtitan saves beside the tensors of a model, which it puts at the top. */
const TRAINING_GROUPS = ["optimizer", "lr_scheduler", "dataloader", "train_state"];
const WRAPPERS = ["state_dict", "model_state_dict", "model", "module"];
/** Where trainers keep the weights, with the likeliest first. */
const WEIGHTS_PATHS = [
  ...WRAPPERS,
  "app.model",
  "state.model",
  "model_state",
  "net",
  "network",
  "params",
  "ema",
  "model_ema",
];

/** Names the tensors, and passes them to `add` in their order. Throws a `Fault`. */
export function nameTensors<T extends ContainerEntry>(
  listed: readonly T[],
  request: NamingRequest,
  add: (name: string, found: Exclude<CheckpointTensor, UnsupportedTensor>, tensor: T) => void,
): Naming {
  const { select, skipUnsupported, asStored, isWanted } = request;
  const groups = [...new Set(listed.map(({ group }) => group))];
  const containers = groups.filter((group): group is string => Boolean(group));
  const prefix = select ?? (groups.length === 1 && WRAPPERS.includes(groups[0]!) ? groups[0] : undefined);
  const leavesTraining = prefix === undefined && !asStored && !request.keepsTrainingState;
  const trainingState = leavesTraining ? trainingStateBeside(listed) : undefined;
  const isUndecided = prefix === undefined && containers.length > 0 && !trainingState;
  const suggestions = isUndecided ? suggestionsFor(listed) : [];
  const names = listed.map((tensor) =>
    trainingState?.includes(topOf(tensor)) ? undefined : nameUnder(prefix, tensor.path)
  );
  if (select !== undefined && names.every((name) => name === undefined)) {
    const tops = quoteSome(containers.length > 0 ? containers : listed.map(({ path }) => path)) || "none";
    throw new Fault(
      "tensor-not-found",
      `it has no tensor under ${quote(select)}. At its top are ${tops}.${adviceOf(suggestionsFor(listed))}`,
    );
  }
  const isTaken = (name: string | undefined, i: number): name is string =>
    name !== undefined && !("code" in listed[i].found);
  const wrappers = wrappersOf(asStored ? [] : names.filter(isTaken));
  const skipped: LeftOut[] = [];
  listed.forEach((tensor, i) => {
    const { path, found } = tensor;
    const name = names[i];
    if (name === undefined) skipped.push({ path, what: NOT_SELECTED });
    else if (!("code" in found)) add(wrappers.unwrap(name), found, tensor);
    else if (found.decoded && request.dequantize) add(wrappers.unwrap(name), found.decoded, tensor);
    else if (found.distributed) throw partOfCheckpoint("one rank's file of a training run");
    else if (skipUnsupported || isWanted?.(wrappers.unwrap(name)) === false) {
      skipped.push({ path, what: found.reason, ...found.packed && { packed: found.packed } });
    } else {
      const forValues = found.decoded ? " For its values, use { dequantize: true }." : "";
      const advice = `${forValues} To leave it out, use { skipUnsupported: true }.${adviceOf(suggestions)}`;
      throw new Fault(found.code, `the tensor ${quote(name)} is ${found.reason}.${advice}`, name);
    }
  });
  return {
    prefix,
    ...wrapperNamingOf(wrappers),
    ...trainingState && { trainingState },
    skipped,
    suggestions,
    choices: isUndecided && groups.length > 1 ? containers : [],
  };
}

/** The name of the tensor at `path`, if it lies under `prefix`. */
export function nameUnder(prefix: string | undefined, path: string): string | undefined {
  if (prefix === undefined || path === prefix) return path;
  return path.startsWith(`${prefix}.`) ? path.slice(prefix.length + 1) : undefined;
}

/** The container at the top that holds a tensor. In a dict that was flattened before it was saved, only its name tells. */
function topOf({ path, group }: ContainerEntry): string {
  return group ?? path.split(".", 1)[0];
}

/** The parts of the training state, if a model's state dict lies at the top beside them. No path selects the model then. */
function trainingStateBeside(listed: readonly ContainerEntry[]): string[] | undefined {
  if (!listed.some(({ path, group }) => group === "optimizer" || path.startsWith("optimizer.state."))) return undefined;
  const { training = [], rest = [] } = Object.groupBy(
    listed,
    (tensor) => TRAINING_GROUPS.includes(topOf(tensor)) ? "training" : "rest",
  );
  const isStateDict = rest.every(({ group }) => group === undefined) && rest.some(({ path }) => path.includes("."));
  return isStateDict ? [...new Set(training.map(topOf))] : undefined;
}

/** What a summary says of the wrappers that were dropped. */
export function wrapperNamingOf({ prefix, steps }: Wrappers): Pick<Naming, "wrapperPrefix" | "wrapperSteps"> {
  return { wrapperPrefix: prefix || undefined, ...steps.length > 0 && { wrapperSteps: steps } };
}

/** The likeliest path, and the one below it if all its tensors are in one attribute, as a Lightning module's often are. */
function suggestionsFor(listed: readonly ContainerEntry[]): string[] {
  const under = (path: string): ContainerEntry[] =>
    listed.filter((tensor) => tensor.group === path.split(".")[0] && tensor.path.startsWith(`${path}.`));
  const best = WEIGHTS_PATHS.find((path) => under(path).length > 0);
  if (best === undefined) return [];
  const rests = under(best).map(({ path }) => path.slice(best.length + 1).split("."));
  const [[step]] = rests;
  return best === "state_dict" && rests.every((rest) => rest.length > 1 && rest[0] === step)
    ? [best, `${best}.${step}`]
    : [best];
}

// What to tell a user whose folder has no model to open.
import { type Steps, wait } from "../engine/steps.ts";
import { type ErrorCode, explain, Fault, type TensorfileError } from "../format/errors.ts";
import { isTrainingState, isWeightsName, USUAL_PICKLES } from "../format/file_kinds.ts";
import { modelOfShard } from "../format/shard_index.ts";
import { quoteSome } from "../format/text.ts";
import type { ModelFormat } from "../formats/format.ts";
import type { Place } from "../io/place.ts";
import { candidatesIn, isNamedAs, preferredOf } from "./candidates.ts";
import { ambiguous, missingIndex, noVariant, ofVariant } from "./folder.ts";

/** The error that says what `folder` holds instead, and what to name. */
export function* explainNoModel(
  place: Place,
  folder: string,
  { formats, variant }: { formats: readonly ModelFormat[]; variant?: string },
): Steps<TensorfileError> {
  const { files, folders } = yield* wait(place.list(folder));
  const path = place.nameOf(folder);
  const fail = (code: ErrorCode, detail: string): TensorfileError => explain("open", new Fault(code, detail), path);
  const readable = formats.filter((format) => format.kind === "file");
  const isReadable = (name: string): boolean => readable.some((format) => isNamedAs(name, format));
  const isModelName = (name: string): boolean => (isWeightsName(name) || isReadable(name)) && !isTrainingState(name);
  const models = files.filter(isModelName);

  if (variant !== undefined && models.length > 0 && ofVariant(models, variant).length === 0) {
    return noVariant(path, variant, models);
  }
  const shards = models.filter((name) => modelOfShard(name) && isReadable(name));
  if (shards.length > 0) return missingIndex(path, shards);

  const modelsBelow: string[] = [];
  const weightsBelow: string[] = [];
  for (const name of folders) {
    const inner = place.within(folder, name);
    const tier = preferredOf(yield* candidatesIn(place, inner, { formats }));
    const fromTop = (file: string): string => place.within(name, file);
    modelsBelow.push(...tier?.names.map(fromTop) ?? []);
    weightsBelow.push(...(yield* wait(place.list(inner))).files.filter(isModelName).map(fromTop));
  }
  // Beside a usual checkpoint, the weights in other folders are only further parts of it.
  if (modelsBelow.length > 0 && !files.some((name) => USUAL_PICKLES.includes(name))) {
    return ambiguous(path, modelsBelow);
  }

  const others = models.length > 0 ? models : weightsBelow;
  if (others.length > 0) {
    const advice = readable.length > 1
      ? "We do not read such files. Download the safetensors version."
      : "If that is a checkpoint, `tensorfile convert` makes one of it, and openModel() opens it as it is.";
    return fail("file-not-found", `the folder holds no safetensors model, only ${quoteSome(others)}. ${advice}`);
  }
  const weights = files.filter(isWeightsName);
  if (weights.length > 0) {
    const detail = `it holds only the state of a training run: ${quoteSome(weights)}. To open such a file, name it.`;
    return fail("file-not-found", detail);
  }
  return fail(
    "file-not-found",
    `the folder holds no safetensors file${readable.length > 1 ? ", and no other weights" : ""}.`,
  );
}

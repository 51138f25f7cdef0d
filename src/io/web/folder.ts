// Which model a folder on the web stands for. It is the one that `open` would choose, found without a listing if possible.
import { TensorfileError } from "../../format/errors.ts";
import {
  chooseAmong,
  EXTENSION,
  INDEX_SUFFIX,
  modelOfIndex,
  modelOfShard,
  USUAL_NAMES,
} from "../../format/shard_index.ts";
import { quote, quoteSome } from "../../format/text.ts";
import { RemoteError } from "./failures.ts";
import type { Place } from "./place.ts";
import { RemoteFile } from "./remote_file.ts";

/** Opens the one model in the folder that `place` names. */
export async function openFolder<T>(
  place: Place,
  open: (path: string) => Promise<T>,
  signal?: AbortSignal,
): Promise<T> {
  const prefix = place.path === "" ? "" : `${place.path}/`, action = `Cannot open ${quote(place.nameOf(place.path))}`;
  const ambiguous = (models: readonly string[]): Error =>
    new TensorfileError("ambiguous-folder", `${action}: choose one of its models: ${quoteSome(models, 40)}.`);
  const usual = USUAL_NAMES.flatMap((name) => [name, name + INDEX_SUFFIX]);
  for (const [i, name] of usual.entries()) {
    const model = await open(prefix + name).catch((error) => isAbsent(error) ? undefined : Promise.reject(error));
    if (model === undefined) continue;
    const others = usual.slice(i + 1).filter((other) => modelOfIndex(other) !== name);
    const found = await Promise.all(others.map((other) => isThere(place, prefix + other, signal)));
    const { models, chosen } = chooseAmong([name, ...others.filter((_, i) => found[i])]);
    if (chosen === undefined) throw ambiguous(models.map((model) => prefix + model));
    return model;
  }

  const files = await place.list?.(signal) ?? [];
  if (files.includes(place.path)) return await open(place.path);
  const below = files.filter((path) => path.startsWith(prefix)).map((path) => path.slice(prefix.length))
    .filter((path) =>
      !/(^|\/)\./.test(path) && (modelOfIndex(path) || (path.endsWith(EXTENSION) && !modelOfShard(path)))
    );
  const { models, chosen } = chooseAmong(below.filter((path) => !path.includes("/")));
  if (chosen !== undefined) return await open(prefix + chosen);
  if (below.length > 0) throw ambiguous((models.length > 0 ? models : below).map((model) => prefix + model));
  throw new TensorfileError("file-not-found", `${action}: no safetensors model was found there.`);
}

function isAbsent(error: unknown): boolean {
  return error instanceof RemoteError && error.isAbsent;
}

async function isThere(place: Place, path: string, signal?: AbortSignal): Promise<boolean> {
  const file = new RemoteFile(place, path, signal);
  try {
    await file.start(1);
    return true;
  } catch (error) {
    // A store denies access to what is not there.
    if (error instanceof RemoteError && error.code !== "network-error") return false;
    throw error;
  } finally {
    file.finishOpening();
  }
}

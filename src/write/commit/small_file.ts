// Writing one small file, such as a signature or a schema.

import { basename, dirname } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { isWeightsName, startsAsWeights } from "../../format/file_kinds.ts";
import { modelOfIndex } from "../../format/shard_index.ts";
import { headAt } from "../../io/files/open_file.ts";
import { systemError } from "../../io/files/system_error.ts";
import { Commit } from "./commit.ts";
import { outputExists, Staging } from "./staging.ts";

const MODEL_JSON = /^(?:\w*config|tokenizer|vocab|model_index|params)\.json$/i;

/** Writes `bytes` at `path` in one step. Without `overwrite`, a file that is there is `output-exists`. */
export async function writeSmallFile(path: string, bytes: Uint8Array, { overwrite = true } = {}): Promise<void> {
  const commit = new Commit(dirname(path), { overwrite });
  const staging = commit.stagingOf(".");
  const name = basename(path);
  try {
    await commit.addFile(name, async () => {
      if (!overwrite && staging.existing(name)) throw outputExists(staging.labelOf(name));
      return staging.nameOf(await staging.stage(bytes, name));
    });
    await commit.publish();
  } catch (error) {
    await commit.discard();
    throw systemError("write", path, error);
  }
}

/** Throws if a file that is no part of a model would take the place of one that is. */
export function checkNotOfModel(path: string): void {
  const name = basename(path);
  const isThere = new Staging(dirname(path), ".").existing(name) !== undefined;
  const isOfModel = isWeightsName(name) || modelOfIndex(name) !== undefined ||
    (isThere && (MODEL_JSON.test(name) || startsAsWeights(headAt(path))));
  if (!isOfModel) return;
  const detail = "that path is for a model's own file, and this output is not one. Choose another.";
  throw explain("write", new Fault("unsupported-job", detail), path);
}

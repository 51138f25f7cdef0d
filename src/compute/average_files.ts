// Averages the other weight files of a model's folder too, such as `2_Dense` of sentence-transformers.

import { mkdtempSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, posix } from "node:path";
import { explain, Fault } from "../format/errors.ts";
import { isWeightsName } from "../format/file_kinds.ts";
import { EXTENSION, usualNameOf } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { removeTree } from "../io/files/folder.ts";
import { withFile } from "../io/files/open_file.ts";
import type { Catalog } from "../model/catalog.ts";
import type { Home, HomeAmendment, HomeFile } from "../model/home.ts";
import type { ModelSource } from "../model/model_source.ts";
import { homeOf, textIn } from "../open/home/home.ts";
import { openModel } from "../open/input.ts";
import { isCopyOf } from "../write/folder/carry.ts";
import { folderOf, MODULES_NAME, modulesIn } from "../write/folder/companions.ts";
import { save } from "../write/save.ts";

/** How the models themselves are combined. */
export interface AverageFilesOptions {
  /** The models after the first. */
  readonly others: readonly Catalog[];
  /** Whether the coefficients for a file add up to 1, so that the average of identical files is that same file. */
  addsUpToOne(file: string): boolean;
  /** `folder` is where the files lie beside their models, with its last slash. */
  combine(models: readonly ModelSource[], folder: string): ModelSource;
}

const PICKLE_NAME = "pytorch_model.bin";

/** Replaces each weight file that is copied with the model by the average of that file over all the models' folders. */
export function averagingFiles({ others, addsUpToOne, combine }: AverageFilesOptions): HomeAmendment {
  return async (first, { stack, signal }) => {
    const modules = modulesIn(await textIn(first, MODULES_NAME));
    const notes = [...first.notes ?? []];
    const homes = new Map<Catalog, Home | undefined>();

    /**
     * A module's `pytorch_model.bin` is written as `model.safetensors`, which sentence-transformers reads in
     * preference.
     */
    function writtenNameOf(name: string): string {
      const isModulePickle = posix.basename(name) === PICKLE_NAME && folderOf(name) && modules.includes(folderOf(name));
      return isModulePickle ? posix.join(folderOf(name), usualNameOf(PICKLE_NAME)) : name;
    }

    async function pathIn(other: Catalog, name: string): Promise<string> {
      if (!homes.has(other)) homes.set(other, stack.use(await homeOf(other, signal)));
      const files = homes.get(other)?.files ?? [];
      const file = files.find((file) => file.name === name) ?? files.find((file) => writtenNameOf(file.name) === name);
      const path = await file?.locate();
      if (typeof path === "string") return path;
      throw refusal(name, `lies beside the first model and not beside ${other.label}`);
    }

    async function averaged(name: string, own: string): Promise<string> {
      const paths = [own];
      for (const other of others) paths.push(await pathIn(other, name));
      if (!name.endsWith(EXTENSION)) {
        if (addsUpToOne(name) && withFile(own, (file) => paths.every((path) => isCopyOf(path, file)))) return own;
        throw refusal(name, "would have to be averaged too, and only safetensors is written");
      }
      using opened = new DisposableStack();
      const models: ModelSource[] = [];
      for (const path of paths) models.push(opened.use(await openModel(path, { signal })));
      const target = join(stack.adopt(mkdtempSync(join(tmpdir(), "tensorfile-")), removeTree), `mean${EXTENSION}`);
      await save(target, combine(models, name.slice(0, -posix.basename(name).length)), { signal });
      notes.push(`Averaged ${quote(name)} too.`);
      return target;
    }

    const names = new Set(first.files.map(({ name }) => name));
    const files = first.files.map((file): HomeFile => {
      if (!isWeightsName(file.name)) return file;
      const name = writtenNameOf(file.name);
      if (name !== file.name && names.has(name)) {
        return { ...file, locate: () => Promise.resolve({ name: file.name, reason: "the weights in another format" }) };
      }
      async function locate(): ReturnType<HomeFile["locate"]> {
        const own = await file.locate();
        return typeof own === "string" ? await averaged(name, own) : own;
      }
      return { ...file, name, locate };
    });
    return { ...first, files, notes };
  };
}

function refusal(name: string, detail: string): Error {
  const advice = "Move it away, or write only the weights.";
  return explain("average the models", new Fault("unsupported-job", `the file ${quote(name)} ${detail}. ${advice}`));
}

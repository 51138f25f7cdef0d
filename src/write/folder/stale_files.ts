// The files of an old model that a loader would apply to the new one, if they stayed in its folder.

import { readdirSync } from "node:fs";
import { posix } from "node:path";
import { isWeightsName } from "../../format/file_kinds.ts";
import { quote } from "../../format/text.ts";
import { spellingIn } from "../../io/files/file_names.ts";
import { isFolder } from "../../io/files/folder.ts";
import { isPresent } from "../../io/files/system_error.ts";
import type { Commit } from "../commit/commit.ts";
import { outputExists } from "../commit/staging.ts";

/** Files that say how the weights were quantized. */
export const QUANTIZATION_FILES: readonly string[] = [
  "hf_quant_config.json",
  "quantize_config.json",
  "quant_config.json",
  "quantization_config.json",
  "recipe.yaml",
];

const PIPELINE_NAME = "model_index.json";
const ADAPTER_CONFIG = "adapter_config.json";

/** Loaders read the files of a group as one. A model that brings one file of a group therefore replaces all of it. */
const GROUPS: readonly (readonly string[])[] = [
  [
    "config.json",
    "params.json",
    "generation_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "model.sig",
    ...QUANTIZATION_FILES,
  ],
  [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
  ],
  ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"],
];

/**
 * Has `commit` delete the companions of the model that it replaces, where the new model has none of that name. `own` are
 * the names of all the new model's files. Where no weights are replaced, the folder's files are the user's, and stay.
 */
export function removeStaleFiles(commit: Commit, own: readonly string[], { overwrite = true } = {}): void {
  const top = commit.stagingOf(".");
  const isThere = (name: string): boolean => isPresent(top.pathOf(name)) && !isFolder(top.pathOf(name));
  commit.addRemovals((changed) => {
    const stale: string[] = [];
    // It would make the folder open as the old pipeline.
    if (own.includes("config.json") && !own.includes(PIPELINE_NAME) && isThere(PIPELINE_NAME)) {
      if (!overwrite) throw outputExists(top.labelOf(PIPELINE_NAME));
      stale.push(PIPELINE_NAME);
    }
    if (!overwrite || !changed.some((name) => isWeightsName(name) && isThere(name))) return stale;
    for (const [folder, names] of Map.groupBy(own, posix.dirname)) {
      const brought = names.map((name) => posix.basename(name));
      const replaced = GROUPS.filter((group) => group.some((name) => brought.includes(name))).flat();
      // A listing gives the names in their own case, where the file system ignores that.
      const listed = isFolder(top.pathOf(folder)) ? readdirSync(top.pathOf(folder)).sort() : [];
      const spelled = brought.map(spellingIn(top.pathOf(folder)));
      const left = listed.filter((name) => replaced.includes(name) && !spelled.includes(name));
      stale.push(...left.map((name) => posix.join(folder, name)).filter(isThere));
    }
    return stale;
  });
}

/** An adapter in the output's folder is a model of its own, so it is not deleted. But it changes what loads there. */
export function notesOnAdapter(commit: Commit, own: readonly string[]): string[] {
  const top = commit.stagingOf(".");
  if (!own.includes("config.json") || own.includes(ADAPTER_CONFIG) || !isPresent(top.pathOf(ADAPTER_CONFIG))) return [];
  return [
    `transformers will apply the adapter of ${
      quote(top.labelOf(ADAPTER_CONFIG))
    } to this model. If it should not, move that away.`,
  ];
}

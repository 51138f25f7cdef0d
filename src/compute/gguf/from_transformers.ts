// Plans a GGUF file from a model of transformers and the other files of its folder.

import { readFile } from "node:fs/promises";
import { isAdapter } from "../../architectures/adapters.ts";
import { architectureOf } from "../../architectures/lookup.ts";
import { statedTie } from "../../architectures/ties.ts";
import { Fault } from "../../format/errors.ts";
import { counted, quote } from "../../format/text.ts";
import type { Home } from "../../model/home.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { configOf, readConfig } from "../../open/home/beside.ts";
import { homeOf, textIn } from "../../open/home/home.ts";
import { CONFIG_NAME } from "../../quantized/settings.ts";
import { literalOf } from "../../tensor/view.ts";
import { isGgufPath } from "../../write/files/output_path.ts";
import { MODULES_NAME } from "../../write/folder/companions.ts";
import { findTiedHead } from "../../write/folder/ties.ts";
import { REPLACED_BY_ADAPTER } from "../adapters/adapter_folder.ts";
import { decodedInputOf } from "../derive.ts";
import { withPendingEdit } from "../pending_config.ts";
import { exactValuesOf } from "../quantize/tensors.ts";
import { architectureKeysOf, samplingKeysOf } from "./keys.ts";
import type { GgufPlan } from "./plan.ts";
import { ropeOf } from "./rope.ts";
import { languageModelOf } from "./settings.ts";
import { TensorMapper } from "./tensors.ts";
import { type TokenizerSource, tokenizerValuesOf } from "./tokenizer/mod.ts";

const GENERATION_CONFIG = "generation_config.json";

/** `name` is what the file calls the model. Throws a `Fault`. */
export async function planFromTransformers(
  model: ModelSource,
  { name, signal }: { name: string | undefined; signal: AbortSignal | undefined },
): Promise<GgufPlan> {
  const { catalog } = contentsOf(model);
  if (isAdapter([...model.keys()], catalog.path)) {
    throw new Fault("unsupported-job", "it is an adapter. Merge it into its base, with the same scheme and output.");
  }
  if (isGgufPath(catalog.files.provenance?.path ?? catalog.path ?? "")) {
    throw new Fault(
      "unsupported-job",
      "it was selected or computed from a GGUF model, which is written again only as it was opened. Start from the " +
        "folder that the GGUF was made of.",
    );
  }
  using home = catalog.components ? undefined : await homeOf(catalog, signal);
  const stored = await readConfig(catalog, signal);
  if (!home || stored.size === 0) {
    throw new Fault(
      "unsupported-job",
      `GGUF holds a model's settings and its tokenizer too. Give the folder of a whole language model, with its ${CONFIG_NAME}, on a disk or the Hub.`,
    );
  }
  const config = withPendingEdit(stored, catalog);
  const language = languageModelOf(config);
  if (home.files.some((file) => file.name === MODULES_NAME)) {
    throw new Fault(
      "unsupported-job",
      `its ${MODULES_NAME} shows a model for embeddings, whose pooling is not written to GGUF.`,
    );
  }
  const { architecture } = language.family;
  const input = decodedInputOf(model);
  const modelType = await architectureOf(config);
  const isTied = statedTie(config) ?? modelType?.row.isTiedByDefault ?? false;
  const values = exactValuesOf(input);
  // A state dict has a tied output layer under both its names, and a saved model would not.
  const repeated = isTied && catalog.files.isCheckpoint ? await findTiedHead(input.source, signal) : undefined;
  if (repeated) values.delete(repeated.head);
  const mapper = new TensorMapper(language, values, modelType);
  const { vocabularySize } = mapper;
  // The tensors come first, since their shapes bound the sizes that the configuration gives.
  const tensors = mapper.mapAll({ isTied });
  const others = mapper.leftOver();
  const rope = ropeOf(language);
  const { keys, notes } = architectureKeysOf(language, vocabularySize);
  const tokenizer = await tokenizerValuesOf(tokenizerSourceOf(home), {
    architecture,
    config: language.settings,
    vocabularySize,
    name,
  });

  if (language.isPart) {
    const leftOut = others.length > 0
      ? ` Left out ${counted(others.length, "tensor")} of its other parts, such as ${quote(others[0])}.`
      : "";
    notes.push(`Wrote only the language model, which takes text alone.${leftOut}`);
  }
  const tables = Object.entries(rope.tables).map(([name, table]) => ({
    name,
    shape: [table.length],
    values: literalOf<never>("F32", table),
  }));
  return {
    architecture,
    keys: {
      "general.architecture": { type: "string", value: architecture },
      "general.type": { type: "string", value: "model" },
      ...tokenizer.name && { "general.name": { type: "string", value: tokenizer.name } },
      ...samplingKeysOf(configOf(await textIn(home, GENERATION_CONFIG))),
      ...Object.fromEntries(
        Object.entries({ ...keys, ...rope.keys }).map(([key, value]) => [`${architecture}.${key}`, value]),
      ),
    },
    encodedKeys: tokenizer.values,
    tensors: [...tables, ...tensors],
    notes: [...input.notes, ...home.notes ?? [], ...tokenizer.notes, ...notes],
  };
}

function tokenizerSourceOf({ files }: Home): TokenizerSource {
  return {
    names: files.map(({ name }) => name),
    async read(name) {
      const path = await files.find((file) => file.name === name)?.locate();
      if (typeof path === "string") return await readFile(path);
      if (!path || path.reason === REPLACED_BY_ADAPTER) return undefined;
      throw new Fault("io-error", `its file ${quote(name)} is ${path.reason}.`);
    },
  };
}

// Trainers such as verl save the whole model that PEFT has wrapped: the base and its LoRA in one checkpoint.

import { isWrappedByAdapter, PEFT_CONFIG } from "../../architectures/adapters.ts";
import { explain, Fault } from "../../format/errors.ts";
import type { Stored } from "../../listing/part.ts";
import { type Catalog, catalogOf } from "../../model/catalog.ts";
import { contentsOf, ModelSource } from "../../model/model_source.ts";
import { readBeside } from "../../open/home/beside.ts";
import type { DerivedModel } from "../derive.ts";
import { type AdapterReader, mergeWith } from "./merge_adapters.ts";
import { plainNameOf, readPeft } from "./read_peft.ts";
import { UnmatchedTensors } from "./unmatched.ts";

/** Where such a checkpoint has the adapter's settings. The second file has only `r`, `lora_alpha` and the task. */
const SETTINGS_FILES = [`lora_adapter/${PEFT_CONFIG}`, "lora_train_meta.json", PEFT_CONFIG];
/** verl's checkpoint lies in this folder of a training step. */
const SETTINGS_FOLDERS = ["", "actor/"];
const ADAPTER_TENSOR = /\.(?:lora_\w+|modules_to_save|trainable_tokens_\w+)\./;

/** `model` with its LoRA merged, if it holds a base with one and their settings lie beside it. */
export async function withOwnAdapterMerged(
  model: ModelSource,
  signal?: AbortSignal,
): Promise<DerivedModel | undefined> {
  const { catalog } = contentsOf(model);
  if (catalog.components || !model.keys().some(isWrappedByAdapter)) return undefined;
  const settings = await settingsBeside(catalog, signal);
  if (!settings) return undefined;
  const { own = [], base = [] } = Object.groupBy(
    catalog.tensors.values(),
    ({ name }) => ADAPTER_TENSOR.test(name) ? "own" : "base",
  );
  const renamed = base.map((stored): Stored => ({ ...stored, name: plainNameOf(stored.name) }));
  const { label, path, metadata, files, home, config } = catalog;
  const tensors = new Map(renamed.map((stored) => [stored.name, stored]));
  const plain = catalogOf({ label, path, tensors, metadata, files, home, ...config });

  const read: AdapterReader = (layers) => {
    try {
      const unmatched = new UnmatchedTensors(layers.tensors.keys());
      const changes = readPeft(new Map(own.map((stored) => [stored.name, stored])), settings, layers, unmatched);
      const notes = unmatched.settle(label, { hasPlaced: changes.length > 0, maySkip: false });
      if (changes.length === 0) {
        throw new Fault("unsupported-job", "it has the names of a model with a LoRA, and no LoRA.");
      }
      return Promise.resolve({ steps: changes.map((change) => ({ change, strength: 1, adapter: catalog })), notes });
    } catch (error) {
      throw explain("merge the LoRA of", error, catalog);
    }
  };
  return await mergeWith(new ModelSource(plain, tensors, { ownsFiles: false }), [read], { signal, others: [model] });
}

async function settingsBeside(catalog: Catalog, signal?: AbortSignal): Promise<Map<string, unknown> | undefined> {
  for (const folder of SETTINGS_FOLDERS) {
    for (const file of SETTINGS_FILES) {
      const settings = await readBeside(catalog, folder + file, signal);
      if (settings.size > 0) return settings;
    }
  }
}

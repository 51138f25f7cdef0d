// Recognizes the format of an adapter, and turns it into the steps of a merge.

import { PEFT_CONFIG } from "../../architectures/adapters.ts";
import { explain, Fault, UsageRangeError } from "../../format/errors.ts";
import { checkOptions } from "../../format/options.ts";
import type { Unresolved } from "../../listing/part.ts";
import { contentsOf, type ModelSource, tensorsOf } from "../../model/model_source.ts";
import { readBeside } from "../../open/home/beside.ts";
import { decodedInputOf } from "../derive.ts";
import { type AdapterFolder, adapterFolderOf } from "./adapter_folder.ts";
import { type AdapterChange, adapterFault } from "./change.ts";
import { isKohya, kohyaChanges } from "./kohya.ts";
import type { MergeStep } from "./merge_step.ts";
import { readPeft } from "./read_peft.ts";
import type { BaseLayers } from "./transposition.ts";
import { UnmatchedTensors } from "./unmatched.ts";

/** An adapter, and how much of it to apply. */
export interface Adapter {
  /** A PEFT adapter that was opened beside its `adapter_config.json`, or one of kohya's. */
  readonly model: ModelSource;
  /** 1 by default. */
  readonly strength?: number;
}

/** The changes that one adapter makes to `base`, and for a PEFT adapter the other files of its folder. */
export async function stepsOf(
  given: Adapter,
  base: BaseLayers,
  { signal, skipUnmatched = false }: { signal?: AbortSignal; skipUnmatched?: boolean },
): Promise<{ steps: MergeStep[]; notes: string[]; folder?: AdapterFolder }> {
  checkOptions("an adapter", given, { model: true, strength: true });
  const { model, strength = 1 } = given;
  const { source } = decodedInputOf(model);
  const adapter = contentsOf(source).catalog;
  if (!Number.isFinite(strength)) throw new UsageRangeError(`The strength ${strength} is not a finite number.`);
  try {
    const settings = await readBeside(adapter, PEFT_CONFIG, signal);
    const unmatched = new UnmatchedTensors(base.tensors.keys());
    const changes = await changesOf(source, settings, base, unmatched);
    const notes = unmatched.settle(adapter.label, { hasPlaced: changes.length > 0, maySkip: skipUnmatched });
    const steps = changes.map((change) => ({ change, strength, adapter }));
    return { steps, notes, folder: settings.size > 0 ? await adapterFolderOf(adapter, signal) : undefined };
  } catch (error) {
    throw explain("merge", error, adapter);
  }
}

async function changesOf(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
  unmatched: UnmatchedTensors,
): Promise<AdapterChange[]> {
  const baseNames = [...base.tensors.keys()];
  const tensors = new Map<string, Unresolved>(contentsOf(adapter).parts);
  if (tensors.size === 0) throw new Fault("unsupported-job", "it holds no tensor.");
  if (isKohya(tensors.keys())) {
    const alphas = new Map<string, number>();
    for (const [name, tensor] of await tensorsOf(adapter, { names: (name) => name.endsWith(".alpha") }).read()) {
      const { data } = tensor.to("F64");
      if (data.length !== 1 || !Number.isFinite(data[0])) throw adapterFault(name, "is not one finite number");
      alphas.set(name, data[0]);
    }
    return kohyaChanges(tensors, alphas, baseNames);
  }
  if (settings.size === 0) {
    throw new Fault(
      "unsupported-job",
      `it is no LoRA of kohya's, and one of PEFT needs its ${PEFT_CONFIG} beside it, which has its scale.`,
    );
  }
  return readPeft(tensors, settings, base, unmatched);
}

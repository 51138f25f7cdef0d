// Recognizes the format of an adapter, and turns it into the steps of a merge.

import { PEFT_CONFIG } from "../../architectures/adapters.ts";
import { DIFFUSERS_SETTINGS_KEY, isKohyaTensor } from "../../architectures/image_adapters.ts";
import { explain, Fault } from "../../format/errors.ts";
import { checkOptions } from "../../format/options.ts";
import type { Unresolved } from "../../listing/part.ts";
import { contentsOf, type ModelSource } from "../../model/model_source.ts";
import { readBeside } from "../../open/home/beside.ts";
import { decodedInputOf } from "../derive.ts";
import { type AdapterFolder, adapterFolderOf } from "./adapter_folder.ts";
import type { BaseLayers } from "./layer_finder.ts";
import type { MergeStep } from "./merge_step.ts";
import { readPeft } from "./read_peft.ts";
import { type AdapterStrength, type ComponentChanges, strengthsByKey, strengthsOf } from "./strengths.ts";
import { UnmatchedTensors } from "./unmatched.ts";

/** An adapter, and how much of it to apply. */
export interface Adapter {
  /** One of PEFT or mlx-lm that was opened beside its `adapter_config.json`, or one for an image model. */
  readonly model: ModelSource;
  /** 1 by default. */
  readonly strength?: AdapterStrength;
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
  const strengths = strengthsByKey(strength);
  try {
    const beside = await readBeside(adapter, PEFT_CONFIG, signal);
    const settings = hasOwnScales(source) ? new Map() : beside;
    const unmatched = new UnmatchedTensors(base.tensors.keys());
    const parts = await changesOf(source, settings, base, unmatched);
    const hasPlaced = parts.some(({ changes }) => changes?.length);
    const notes = unmatched.settle(adapter.label, { hasPlaced, maySkip: skipUnmatched });
    notes.push(...parts.flatMap(({ note }) => note ?? []));
    const absent = parts.filter(({ changes }) => !changes).map(({ component }) => component);
    if (absent.length > 0) {
      notes.push(`Left out what ${adapter.label} has for ${absent.join(" and ")}, which the base lacks.`);
    }
    const steps = strengthsOf(parts, strengths, adapter.label).flatMap((strength, i) => {
      const { component, changes = [] } = parts[i];
      return changes.map((change) => ({ change, strength, adapter, component }));
    });
    return { steps, notes, folder: settings.size > 0 ? await adapterFolderOf(adapter, signal) : undefined };
  } catch (error) {
    throw explain("merge", error, adapter);
  }
}

/** Whether the file itself has the scales of `adapter`. A configuration beside it is then that of another. */
function hasOwnScales(adapter: ModelSource): boolean {
  return DIFFUSERS_SETTINGS_KEY in adapter.metadata || adapter.keys().some(isKohyaTensor);
}

async function changesOf(
  adapter: ModelSource,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
  unmatched: UnmatchedTensors,
): Promise<ComponentChanges[]> {
  const tensors = new Map<string, Unresolved>(contentsOf(adapter).parts);
  if (tensors.size === 0) throw new Fault("unsupported-job", "it holds no tensor.");
  if (settings.size === 0 || !base.architecture) {
    const { isImageModel, readImageAdapter } = await import("./image/read_image.ts");
    if (settings.size === 0 || isImageModel(base)) return await readImageAdapter(adapter, settings, base, unmatched);
  }
  return [{ changes: readPeft(tensors, settings, base, unmatched) }];
}

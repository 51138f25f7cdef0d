import { saveInputs, type SaveOptions, type Target } from "../files/save.ts";
import { explain, Fault } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { type Inputs, inputsOf } from "../model/inputs.ts";
import type { ModelSource } from "../model/model_source.ts";
import type { Saved } from "../model/write.ts";

/** What `merge` wrote. */
export interface Merged extends Saved {
  /** The metadata keys on which the models disagreed. Each has the value of the first model that had it. */
  readonly conflictingKeys: readonly string[];
}

/** Writes the tensors and the metadata of several models as one. A name that two of them have is `duplicate-name`. */
export async function merge(target: Target, models: Iterable<ModelSource>, options: SaveOptions = {}): Promise<Merged> {
  try {
    const all = Array.from(models, (model) => inputsOf(model));
    checkNames(all);
    const pairs = all.flatMap(({ metadata }) => Object.entries(metadata)), metadata = toMetadata(pairs.toReversed());
    const conflicts = new Set(pairs.filter(([key, value]) => metadata[key] !== value).map(([key]) => key));
    const inputs = {
      items: all.flatMap(({ items }) => items),
      catalogs: all.flatMap(({ catalogs }) => catalogs),
      metadata,
      settings: all.find(({ settings }) => settings)?.settings,
    };
    const saved = await saveInputs(target, inputs, options);
    return { ...saved, conflictingKeys: [...conflicts].filter((key) => !saved.staleKeys.includes(key)) };
  } catch (error) {
    throw explain("merge the models", error);
  }
}

function checkNames(all: readonly Inputs[]): void {
  const owners = new Map<string, string>();
  for (const { items, catalogs: [{ label }] } of all) {
    for (const { name } of items) {
      if (owners.has(name)) {
        throw new Fault(
          "duplicate-name",
          `the tensor ${quote(name)} is in both ${owners.get(name)} and ${label}. Rename or leave out one.`,
        );
      }
      owners.set(name, label);
    }
  }
}

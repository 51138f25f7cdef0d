import { SAVE_OPTIONS, saveInputs, type SaveOptions, type Target } from "../io/files/save.ts";
import { explain, Fault } from "../format/errors.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { checkOptions } from "../format/options.ts";
import { quote } from "../format/text.ts";
import { type Inputs, inputsOf } from "../model/inputs.ts";
import type { ModelSource } from "../model/model_source.ts";
import type { Saved } from "../model/write.ts";

/** How PEFT, diffusers, kohya and LyCORIS name the tensors of an adapter. */
const ADAPTER_NAME = /(?:^|[._])(?:lora|lokr|hada|b?oft|ia3|vera)[._]|\.(?:alpha|dora_scale|diff|diff_b)$/;

/** What `merge` wrote. */
export interface Merged extends Saved {
  /** The metadata keys on which the models disagreed. Each has the value of the first model that had it. */
  readonly conflictingKeys: readonly string[];
}

/** Writes the tensors and the metadata of several models as one. A name that two of them have is `duplicate-name`. */
export async function merge(target: Target, models: Iterable<ModelSource>, options: SaveOptions = {}): Promise<Merged> {
  checkOptions("merge()", options, SAVE_OPTIONS);
  try {
    const all = Array.from(models, (model) => inputsOf(model));
    checkNoAdapterAndBase(all);
    checkNames(all);
    const pairs = all.flatMap(({ metadata }) => Object.entries(metadata)), metadata = toMetadata(pairs.toReversed());
    const conflicts = new Set(pairs.filter(([key, value]) => metadata[key] !== value).map(([key]) => key));
    const inputs = {
      items: all.flatMap(({ items }) => items),
      catalogs: all.flatMap(({ catalogs }) => catalogs),
      metadata,
      needed: neededByAll(all),
    };
    const saved = await saveInputs(target, inputs, options);
    return { ...saved, conflictingKeys: [...conflicts].filter((key) => !saved.staleKeys.includes(key)) };
  } catch (error) {
    throw explain("merge the models", error);
  }
}

/** For other metadata the first value is kept. Here that would give the other model's weights a wrong meaning. */
function neededByAll(all: readonly Inputs[]): Metadata {
  const pairs = all.flatMap(({ needed = {} }) => Object.entries(needed)), needed = toMetadata(pairs);
  const conflict = pairs.find(([key, value]) => needed[key] !== value);
  if (!conflict) return needed;
  throw new Fault(
    "scaled-weight",
    `their quantized weights need different values of the metadata ${quote(conflict[0])}. Keep them apart.`,
  );
}

/** Joining would only put an adapter's tensors beside the weights, where loaders ignore them. */
function checkNoAdapterAndBase(all: readonly Inputs[]): void {
  const isAdapter = ({ items, catalogs: [{ path = "" }] }: Inputs): boolean =>
    /(?:^|[/\\])adapter_model\.[^/\\]*$/.test(path) ||
    items.filter(({ name }) => ADAPTER_NAME.test(name)).length > items.length / 2 ||
    (items.every(({ name }) => name.startsWith("base_model.")) && items.some(({ name }) => ADAPTER_NAME.test(name)));
  const adapter = all.find(isAdapter), base = all.find((inputs) => !isAdapter(inputs));
  if (!adapter || !base) return;
  throw new Fault(
    "unsupported-job",
    `${adapter.catalogs[0].label} is an adapter. Joining it to ${base.catalogs[0].label} would not apply it, and the ` +
      "result would load as the base model. Use PEFT's merge_and_unload, or examples/merge_lora.ts.",
  );
}

function checkNames(all: readonly Inputs[]): void {
  const owners = new Map<string, string>();
  for (const { items, catalogs: [{ label }] } of all) {
    for (const { name } of items) {
      if (owners.has(name)) {
        throw new Fault(
          "duplicate-name",
          `the tensor ${quote(name)} is in both ${owners.get(name)} and ${label}. Rename or leave out one.`,
          name,
        );
      }
      owners.set(name, label);
    }
  }
}

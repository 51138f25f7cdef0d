// Puts a VAE that has a file of its own in the place of a model's VAE, whatever either calls its tensors.
import {
  hasDiffusersNames,
  isTrainingLeftover,
  missingVaePrefixOf,
  nativeVaeNames,
  VAE_FOLDER,
  VAE_HALVES,
  vaePrefixOf,
} from "../architectures/vae.ts";
import type { Resolved } from "../engine/source.ts";
import { Fault } from "../format/errors.ts";
import { toMetadata } from "../format/header_scanner.ts";
import { formatShape, quote, quoteSome } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { simplify } from "../tensor/evaluate.ts";
import { reshaped } from "../tensor/view.ts";
import type { Inputs, OutputTensor } from "../write/inputs.ts";

/** What a model brings to a merge, with sentences on how that differs from what it has. */
export interface Replacement {
  readonly inputs: Inputs;
  readonly notes: readonly string[];
}

/**
 * If `later` is a VAE whose names are not those of the VAE in `first`: its tensors under the names of those that they
 * replace. Any other model stays as it is. Throws a `Fault` if the two VAEs are not built alike.
 */
export function withVaePlaced(first: Inputs, later: Inputs): Replacement {
  const old = vaeIn(first);
  const given = vaeIn(later);
  if (!old && given?.prefix === "") checkNoCheckpoint(first);
  if (!old || !given || given.tensors.size < later.items.length) return { inputs: later, notes: [] };
  const leftovers = [...given.tensors.keys()].filter(isTrainingLeftover);
  const [oldNames, givenNames] = [old, given].map(({ tensors }) =>
    [...tensors.keys()].filter((name) => !isTrainingLeftover(name))
  );
  const [oldNative, givenNative] = [oldNames, givenNames].map(nativeVaeNames);
  const places = new Map(oldNames.map((name) => [oldNative(name), old.tensors.get(name)!]));
  const isRenamed = (name: string): boolean =>
    (places.get(givenNative(name))?.name ?? old.prefix + name) !== given.prefix + name;
  const isAlike = hasDiffusersNames(oldNames) === hasDiffusersNames(givenNames) && !givenNames.some(isRenamed);
  if (isAlike) return { inputs: later, notes: [] };

  const misfit = (detail: string, tensor: string): Fault =>
    new Fault("unsupported-job", `${given.label} is not built like the VAE of ${old.label}: ${detail}.`, tensor);
  const items = givenNames.map((name): OutputTensor => {
    const item = given.tensors.get(name)!;
    const place = places.get(givenNative(name));
    if (!place) throw misfit(`its ${quote(item.name)} has no place there`, item.name);
    if (squeezed(place.shape) !== squeezed(item.shape)) {
      const shapes = `is ${formatShape(item.shape)}, and ${quote(place.name)} is ${formatShape(place.shape)}`;
      throw misfit(`its ${quote(item.name)} ${shapes}`, item.name);
    }
    places.delete(givenNative(name));
    const content = simplify(reshaped(item.content as Resolved, place.shape));
    return { ...item, name: place.name, shape: place.shape, content };
  });
  const halves = VAE_HALVES.filter((half) => givenNames.some((name) => name.startsWith(half)));
  const lacking = places.entries().find(([name]) => halves.some((half) => name.startsWith(half)))?.[1];
  if (lacking) throw misfit(`it has nothing for ${quote(lacking.name)}`, lacking.name);

  const notes = [`Put ${given.label} in the place of the VAE${old.prefix && `, under ${quote(old.prefix)}`}.`];
  const kept = Array.from(places.values(), ({ name }) => name);
  if (kept.length > 0) notes.push(`Kept ${quoteSome(kept, 3)}, which the new VAE lacks.`);
  if (leftovers.length > 0) notes.push(`Left out ${quoteSome(leftovers, 3)}, which only training needs.`);
  // The VAE's metadata, such as its title and its architecture, would be untrue of the result.
  return { inputs: { items, catalogs: later.catalogs, metadata: toMetadata([]) }, notes };
}

/** Throws a `Fault`, with what to do instead, if a pipeline is among `models`. */
export function checkNoPipeline(models: readonly ModelSource[]): void {
  const [first, ...later] = models.map((model) => contentsOf(model).catalog);
  if (![first, ...later].some(({ components }) => components)) return;
  const isSwap = first.components?.has(VAE_FOLDER) && models.some((model) => vaePrefixOf([...model.keys()]) === "");
  const advice = isSwap
    ? `To swap its VAE, name its folder ${
      quote(`${VAE_FOLDER}/`)
    } as the first input, and put the result in that one's place.`
    : "Name one of its folders.";
  throw new Fault("unsupported-job", `a pipeline cannot be merged with another input. ${advice}`);
}

/** Throws a `Fault` for a checkpoint that has no VAE. Merely joining one to it would give names that no loader reads. */
function checkNoCheckpoint({ items, catalogs }: Inputs): void {
  const prefix = missingVaePrefixOf(items.map(({ name }) => name));
  if (prefix === undefined) return;
  throw new Fault(
    "unsupported-job",
    `${catalogs[0].label} has no VAE to replace. To add one, put ${quote(prefix)} before its native names, and join ` +
      "the two without the option replace.",
  );
}

/** The tensors of a model's VAE, by what follows the `prefix` in their names. */
function vaeIn(
  { items, catalogs }: Inputs,
): { label: string; prefix: string; tensors: Map<string, OutputTensor> } | undefined {
  const prefix = vaePrefixOf(items.map(({ name }) => name));
  if (prefix === undefined) return undefined;
  const own = items.filter(({ name }) => name.startsWith(prefix));
  return {
    label: catalogs[0].label,
    prefix,
    tensors: new Map(own.map((item) => [item.name.slice(prefix.length), item])),
  };
}

/** A shape without the kernel of a convolution of 1 by 1, as text. */
function squeezed(shape: readonly number[]): string {
  return String(shape.slice(2).every((length) => length === 1) ? shape.slice(0, 2) : shape);
}

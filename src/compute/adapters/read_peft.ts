import { quote } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { type AdapterChange, adapterFault } from "./change.ts";
import { peftChanges } from "./peft.ts";
import { type BaseLayers, withTransposition } from "./transposition.ts";

/** The changes that an adapter with these `settings` makes to `base`. Throws a `Fault`. */
export function readPeft(
  tensors: ReadonlyMap<string, Unresolved>,
  settings: ReadonlyMap<string, unknown>,
  base: BaseLayers,
): AdapterChange[] {
  const baseNames = [...base.tensors.keys()];
  // A model with a head has a prefix such as `model.` that the bare model lacks. The adapter may be for either form.
  const own = new Set(baseNames);
  const rest = (name: string): string => name.slice(name.indexOf(".") + 1);
  const byRest = Map.groupBy(baseNames, rest);
  const matchesOf = (name: string): string[] => {
    if (own.has(name)) return [name];
    if (own.has(rest(name)) && rest(name).includes(".")) return [rest(name)];
    return byRest.get(name) ?? [];
  };
  const changes = peftChanges(tensors, settings, (name, from) => {
    const found = matchesOf(name);
    if (found.length === 1) return found[0];
    throw adapterFault(from, `finds no place in the base, which has no ${quote(name)}`);
  });
  return withTransposition(changes, base, settings.get("fan_in_fan_out") === true);
}

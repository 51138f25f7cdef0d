// The part of a selection that changes names.
import { Fault, UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { Part } from "../listing/part.ts";
import { followRename } from "../quantized/names.ts";
import type { Chooser, Parts } from "./choices.ts";

/**
 * `parts` under the names that `newNameOf` gives. A companion that is given none follows its weight, whose name
 * `weightNames` has. Throws a `Fault`.
 */
export function renameParts(
  parts: Parts,
  newNameOf: Chooser<string>,
  weightNames: ReadonlyMap<string, string>,
): Parts {
  const chosen = new Map<string, string>();
  for (const [name, part] of parts) {
    const newName = newNameOf(name, part) ?? name;
    if (typeof newName !== "string") throw new UsageError(`The new name of ${quote(name)} must be a string.`);
    if (newName !== name) chosen.set(name, newName);
  }

  function followWeight(name: string): string {
    const from = weightNames.get(name);
    const to = from && chosen.get(from);
    return (to && followRename(name, { from, to })) || name;
  }

  const result = new Map<string, Part>();
  for (const [name, part] of parts) {
    const newName = chosen.get(name) ?? followWeight(name);
    if (result.has(newName)) {
      throw new Fault("duplicate-name", `two tensors would be named ${quote(newName)}.`, newName);
    }
    result.set(newName, part);
  }
  return result;
}

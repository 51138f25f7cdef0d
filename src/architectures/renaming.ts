// From the name that a checkpoint stores to those that transformers loads it under.

import type { Conversion, Rename } from "./row.ts";

/** The names that a stored tensor is loaded under. One that is split has several. */
export interface LoadedNames {
  readonly names: readonly string[];
  /** Its name before any conversion. */
  readonly renamed: string;
  /** How its values are joined, split or reordered too. */
  readonly conversion?: Conversion;
  /** Its place among the tensors that it is joined with. */
  readonly position?: number;
}

/** Applies the rules of a row. `prefix` is the first step that the bare model lacks. */
export function renamerOf(renames: readonly Rename[], prefix: string): (stored: string) => LoadedNames {
  const rules = renames.map((rename) => ({ ...rename, pattern: new RegExp(rename.from) }));
  const plainRules = rules.filter((rule) => !rule.conversion);
  const conversions = rules.filter((rule) => rule.conversion);

  function apply({ pattern, to, scope }: typeof rules[number], name: string): string[] | undefined {
    const start = scope === undefined ? "" : startsOf(scope, prefix).find((start) => name.startsWith(start));
    if (start === undefined) return undefined;
    const rest = name.slice(start.length);
    const match = pattern.exec(rest);
    if (!match) return undefined;
    const group = match.slice(1).find((text) => text !== undefined) ?? "";
    return to.map((target) => start + rest.replace(match[0], () => target.split("\\1").join(group)));
  }

  return (stored) => {
    const renamed = plainRules.reduce((name, rule) => apply(rule, name)?.[0] ?? name, stored);
    for (const rule of conversions) {
      const converted = apply(rule, renamed);
      if (!converted) continue;
      const position = rule.order?.findIndex((source) => new RegExp(source).test(renamed));
      return { names: converted, renamed, conversion: rule.conversion, position };
    }
    return { names: [renamed], renamed };
  };
}

/** What the names of an inner model start with, in a model with a head and in the bare one. */
function startsOf(scope: string, prefix: string): string[] {
  const bare = scope && `${scope}.`;
  return [prefix ? `${prefix}.${bare}` : bare, bare];
}

import { TensorfileError, UsageError } from "../format/errors.ts";
import { nearNames, quote, quoteSome } from "../format/text.ts";
import type { ModelSource } from "../model/model_source.ts";

const WILDCARDS: ReadonlyMap<string, string> = new Map([["*", "(.*)"], ["?", "."]]);

/** A pattern for a whole name, where `*` is any text and `?` one character. */
export function patternOf(pattern: string): RegExp {
  const source = pattern.replace(/[\\^$.*+?()[\]{}|/]/g, (sign) => WILDCARDS.get(sign) ?? `\\${sign}`);
  return new RegExp(`^${source}$`, "su");
}

/** A pattern that matches nothing is a typo, and would silently keep, drop or cast the wrong tensors. */
function compile(pattern: string, names: readonly string[]): RegExp {
  const compiled = patternOf(pattern);
  if (names.some((name) => compiled.test(name))) return compiled;
  const near = nearNames(pattern, names);
  throw new TensorfileError(
    "tensor-not-found",
    `No tensor matches ${quote(pattern)}. A pattern covers a whole name, with * for any text.` +
      (near.length > 0 ? ` Near names are ${quoteSome(near)}.` : ""),
  );
}

/** A test for names that match any of `patterns`. Each must match in `model`. */
export function matching(patterns: readonly string[], model: { keys(): Iterable<string> }): (name: string) => boolean {
  const names = [...model.keys()];
  const compiled = patterns.map((pattern) => compile(pattern, names));
  return (name) => compiled.some((pattern) => pattern.test(name));
}

/**
 * A `rename` option from rules such as `model.*=*`: each `*` on the right repeats one on the left. The rules apply in
 * turn, each to the names that the earlier ones have left.
 */
export function renaming(rules: readonly string[], model: ModelSource): (name: string) => string | undefined {
  const before = [...model.keys()];
  const after = rules.reduce((names, rule) => {
    const [from, to, extra] = rule.split("=");
    if (to === undefined || extra !== undefined || to.split("*").length > from.split("*").length) {
      throw new UsageError(`The rule ${quote(rule)} must be FROM=TO, with no more * on the right than on the left.`);
    }
    const pattern = compile(from, names);
    return names.map((name) => {
      const texts = pattern.exec(name)?.slice(1);
      return texts ? to.replaceAll("*", () => texts.shift()!) : name;
    });
  }, before);
  const newNames = new Map(before.map((name, i) => [name, after[i]]));
  return (name) => newNames.get(name);
}

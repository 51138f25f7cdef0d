import { TensorfileError } from "../format/errors.ts";
import { nearNames, quote, quoteSome } from "../format/text.ts";
import type { ModelSource } from "../model/model_source.ts";

/** A pattern that matches nothing is a typo, and would silently keep, drop or cast the wrong tensors. */
function compile(pattern: string, model: ModelSource): RegExp {
  const source = pattern.replace(
    /[\\^$.*+?()[\]{}|/]/g,
    (sign) => sign === "*" ? "(.*)" : sign === "?" ? "." : `\\${sign}`,
  );
  const compiled = new RegExp(`^${source}$`, "su");
  if (model.keys().some((name) => compiled.test(name))) return compiled;
  const near = nearNames(pattern, model.keys());
  throw new TensorfileError(
    "tensor-not-found",
    `No tensor matches ${quote(pattern)}. A pattern covers a whole name, with * for any text.` +
      (near.length > 0 ? ` Near names are ${quoteSome(near)}.` : ""),
  );
}

/** A test for names that match any of `patterns`, where `*` is any text and `?` one character. Each must match in `model`. */
export function matching(patterns: readonly string[], model: ModelSource): (name: string) => boolean {
  const compiled = patterns.map((pattern) => compile(pattern, model));
  return (name) => compiled.some((pattern) => pattern.test(name));
}

/** A `rename` option from rules such as `model.*=*`: each `*` on the right repeats one on the left. The first match wins. */
export function renaming(rules: readonly string[], model: ModelSource): (name: string) => string | undefined {
  const compiled = rules.map((rule) => {
    const [from, to, extra] = rule.split("=");
    if (to === undefined || extra !== undefined || to.split("*").length > from.split("*").length) {
      throw new TypeError(`The rule ${quote(rule)} must be FROM=TO, with no more * on the right than on the left.`);
    }
    return { from: compile(from, model), to };
  });
  return (name) => {
    for (const { from, to } of compiled) {
      const texts = from.exec(name)?.slice(1);
      if (texts) return to.replaceAll("*", () => texts.shift()!);
    }
  };
}

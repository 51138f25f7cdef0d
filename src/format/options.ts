import { UsageError } from "./errors.ts";
import { nearNames, quote } from "./text.ts";

/** The names of all options in `Options`. The compiler keeps such a record complete. */
export type Known<Options> = Readonly<Record<keyof Options, true>>;

/** Throws unless `options` is an object with only `known` keys. A misspelt option would silently change the result. */
export function checkOptions(call: string, options: unknown, known: Readonly<Record<string, true>>): void {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw new UsageError(`The options of ${call} must be an object. They are: ${Object.keys(known).join(", ")}.`);
  }
  for (const key in options) {
    if (known[key] === true) continue;
    const [near] = nearNames(key, Object.keys(known));
    throw new UsageError(
      `${call} has no option ${quote(key)}. ${
        near ? `Did you mean ${near}?` : `It has: ${Object.keys(known).join(", ")}.`
      }`,
    );
  }
}

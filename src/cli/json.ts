import { countGarbage } from "../../ffi/garbage.ts";
import { escapeText } from "../format/text.ts";
import { ROW_GARBAGE_BYTES } from "./text.ts";

/** JSON that is safe on a terminal and loses nothing: large integers stay exact, and NaN is not `null`. */
export function toJson(value: unknown): string {
  const { rawJSON } = JSON as unknown as { rawJSON(text: string): unknown };
  return escapeText(JSON.stringify(value, (_, item) => {
    if (typeof item === "bigint") return rawJSON(String(item));
    return typeof item === "number" && !Number.isFinite(item) ? String(item) : item;
  }));
}

/** Like `toJson`, in pieces, so that the long lists at the top of a report are never held whole. They may be iterators. */
export function* jsonPieces(report: unknown): Generator<string> {
  if (Object.getPrototypeOf(report ?? 0) !== Object.prototype) return yield toJson(report);
  let lead = "{";
  for (const [key, value] of Object.entries(report!)) {
    if (value === undefined) continue;
    yield `${lead}${toJson(key)}:`;
    lead = ",";
    if (!(Array.isArray(value) || value instanceof Iterator)) {
      yield toJson(value);
      continue;
    }
    let separator = "[";
    for (const item of value as Iterable<unknown>) {
      yield separator + toJson(item ?? null);
      separator = ",";
      countGarbage(ROW_GARBAGE_BYTES);
    }
    yield separator === "[" ? "[]" : "]";
  }
  yield lead === "{" ? "{}" : "}";
}

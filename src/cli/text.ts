import { countGarbage } from "../../ffi/garbage.ts";
import { counted, escapeText } from "../format/text.ts";

/** Roughly the memory that formatting one row allocates and drops. */
const ROW_GARBAGE_BYTES = 2 ** 12;
/** A longer cell does not widen its column. */
const MAX_PADDED = 100;

/** Lines with the cells in columns. Those from `firstNumber` on are aligned to the right. Cells are escaped. */
export function table(rows: readonly (readonly string[])[], firstNumber = Infinity): string[] {
  return [...tableOf(rows, (row) => row, { firstNumber })];
}

/**
 * Like `table`, one line at a time, so that a long table is never held whole. `rowOf` runs twice for each item, first to
 * find the widths. `noteOf` gives text to follow the columns, and runs once.
 */
export function* tableOf<T>(
  items: readonly T[],
  rowOf: (item: T) => readonly string[],
  { firstNumber = Infinity, noteOf }: { firstNumber?: number; noteOf?(item: T): string } = {},
): Generator<string> {
  const widths: number[] = [];
  for (const item of items) {
    countGarbage(ROW_GARBAGE_BYTES);
    const row = rowOf(item);
    for (let i = 0; i < row.length; i++) {
      widths[i] = Math.max(widths[i] ?? 0, Math.min(escapeText(row[i]).length, MAX_PADDED));
    }
  }
  const pad = (cell: string, i: number): string =>
    escapeText(cell)[i >= firstNumber ? "padStart" : "padEnd"](widths[i]);
  for (const item of items) {
    countGarbage(ROW_GARBAGE_BYTES);
    yield `${rowOf(item).map(pad).join("  ")}  ${escapeText(noteOf?.(item) ?? "")}`.trimEnd();
  }
}

/** A measured value in a few digits. */
export function figure(value: number): string {
  if (Number.isNaN(value)) return "-";
  if (Number.isSafeInteger(value) && Math.abs(value) < 1e9) return String(value);
  return Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5 ? value.toPrecision(5) : value.toExponential(4);
}

/** The start of a text that may be a whole picture in base64. */
export function shortened(text: string, most = 100): string {
  return text.length > most ? `${text.slice(0, most - 20)}... (${counted(text.length, "character")})` : text;
}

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

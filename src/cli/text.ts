import { countGarbage } from "../../ffi/garbage.ts";
import { counted, escapeText } from "../format/text.ts";

/** Roughly the memory that formatting one row allocates and drops. */
export const ROW_GARBAGE_BYTES = 2 ** 12;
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

// Numbers and names as the page writes them.
import { formatSize, type Totals } from "../../src/browser.ts";

/** An integer with all its digits, and any other number with six. One that rounds to an integer keeps its zeros. */
export function number(value: number | bigint): string {
  return typeof value === "bigint" || Number.isSafeInteger(value)
    ? value.toLocaleString("en")
    : value.toPrecision(6).replace(/(\.\d*[1-9])0+(?=e|$)/, "$1");
}

export function counted(count: number, noun: string): string {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** The start of a text that may be too long to lay out. */
export function clipped(text: string, length = 300): string {
  return text.length > length ? `${text.slice(0, length)}…` : text;
}

export function shapeText(shape: readonly number[]): string {
  return `[${clipped(shape.join(", "), 100)}]`;
}

export function totalsText({ tensors, parameters, isLowerBound, byteLength }: Totals): string {
  const count = counted(parameters, "parameter");
  return [counted(tensors, "tensor"), isLowerBound ? `at least ${count}` : count, formatSize(byteLength)].join(", ");
}

// A tensor as `console.log` shows it.
import { type Dtype, FACTS } from "../format/dtype.ts";
import type { Description } from "../format/shape.ts";
import { formatShape } from "../format/text.ts";

/** The key of the method that Deno, Bun and Node ask for an object's text. */
export const INSPECT: unique symbol = Symbol.for("nodejs.util.inspect.custom");

/** The values that are shown. They are whole bytes in every dtype. */
export const SHOWN_VALUES = 8;

/** A dtype and a shape, as in `F32 [2, 3]`. */
export function formatDescription({ dtype, shape }: Description): string {
  return `${dtype} ${formatShape(shape)}`;
}

/** A dtype that has a typed array everywhere, and holds every value of `dtype`. */
export function shownAs(dtype: Dtype): Dtype {
  return FACTS[dtype].kind === "float" ? "F64" : dtype;
}

/** The members of a typed array of `shownAs(dtype)`, each as text. */
export function spellValues(dtype: Dtype, values: ArrayLike<number | bigint>): string[] {
  const isRounded = dtype === "C64" || (dtype !== "F64" && FACTS[dtype].kind === "float");
  const texts = Array.from(values, (value) => {
    if (dtype === "BOOL") return String(value !== 0);
    return Object.is(value, -0) ? "-0" : String(isRounded ? Number(Number(value).toPrecision(7)) : value);
  });
  if (dtype !== "C64") return texts;
  return texts.flatMap((text, i) => i % 2 ? `${texts[i - 1]}${text.startsWith("-") ? "" : "+"}${text}i` : []);
}

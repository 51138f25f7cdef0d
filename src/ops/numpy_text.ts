import { type Dtype, FACTS } from "../format/dtype.ts";
import type { NestedValues, Scalar, TensorPreview } from "./preview.ts";

const LINE_WIDTH = 75;
const MAX_DECIMALS = 8;

type Complex = Extract<Scalar, object>;

/** Prints a preview as NumPy prints an array. Floats that NumPy lacks appear as `float32` would. */
export function formatValues({ dtype, values }: TensorPreview): string {
  const leaves = ([values] as unknown[]).flat(Infinity).filter((value) => value !== null) as Scalar[];
  return layOut(values, formatterOf(dtype, leaves), 1, LINE_WIDTH).trimStart();
}

function formatterOf(dtype: Dtype, leaves: readonly Scalar[]): (value: Scalar) => string {
  const { kind } = FACTS[dtype];
  if (kind === "bool") return (value) => value ? " True" : "False";
  if (kind === "float") return floatFormatter(leaves as number[], dtype, "") as (value: Scalar) => string;
  if (kind === "complex") {
    const real = floatFormatter(leaves.map((value) => (value as Complex).real), "F32", "");
    const imaginary = floatFormatter(leaves.map((value) => (value as Complex).imaginary), "F32", "+");
    return (value) => real((value as Complex).real) + imaginary((value as Complex).imaginary).replace(/ *$/, "j$&");
  }
  const width = widest(leaves.map(String));
  return (value) => String(value).padStart(width);
}

function widest(texts: readonly string[]): number {
  return texts.reduce((most, text) => Math.max(most, text.length), 0);
}

/** The fewest digits that `round` takes back to `value`. */
function shortest(value: number, round: (value: number) => number): number {
  for (let digits = 1; digits < 17; digits++) {
    const candidate = Number(value.toPrecision(digits));
    if (round(candidate) === value) return candidate;
  }
  return value;
}

/** How NumPy rounds a float type, and the magnitude from which it prints that type with exponents. */
function precisionOf(dtype: Dtype): { round(value: number): number; large: number } {
  if (dtype === "F64") return { round: Number, large: 1e8 };
  return dtype === "F16" ? { round: Math.f16round, large: 1e3 } : { round: Math.fround, large: 1e6 };
}

/** Gives all `values` one width, with their decimal points aligned. */
function floatFormatter(values: readonly number[], dtype: Dtype, plus: string): (value: number) => string {
  const { round, large } = precisionOf(dtype);
  const finite = values.filter(Number.isFinite);
  const magnitudes = finite.map(Math.abs).filter((value) => value > 0);
  const most = magnitudes.reduce((a, b) => Math.max(a, b), 0);
  const least = magnitudes.reduce((a, b) => Math.min(a, b), Infinity);
  const scientific = most >= large || least < round(1e-4) || round(most / least) > 1000;
  const signOf = (value: number): string => value < 0 || Object.is(value, -0) ? "-" : plus;

  function split(value: number, decimals?: number): { whole: string; fraction: string; exponent: string } {
    const magnitude = Math.abs(value);
    const brief = shortest(magnitude, round);
    const briefText = scientific ? brief.toExponential() : String(brief);
    const needed = /\.(\d+)/.exec(briefText)?.[1].length ?? 0;
    const places = decimals ?? Math.min(needed, MAX_DECIMALS);
    const rounded = scientific ? magnitude.toExponential(places) : magnitude.toFixed(places);
    const text = places === needed ? briefText : rounded;
    const [, whole, fraction, exponent = ""] = /^(\d+)\.?(\d*)(?:e(.*))?$/.exec(text)!;
    return {
      whole: signOf(value) + whole,
      fraction: decimals === undefined ? fraction.replace(/0+$/, "") : fraction,
      exponent,
    };
  }
  const special = (value: number): string => Number.isNaN(value) ? `${plus}nan` : `${signOf(value)}inf`;

  const parts = finite.map((value) => split(value));
  const decimals = widest(parts.map(({ fraction }) => fraction));
  const exponentDigits = Math.max(2, widest(parts.map(({ exponent }) => exponent)) - 1);
  const tail = 1 + decimals + (scientific ? 2 + exponentDigits : 0);
  const specials = values.filter((value) => !Number.isFinite(value)).map(special);
  const width = Math.max(widest(parts.map(({ whole }) => whole)) + tail, widest(specials));
  return (value) => {
    if (!Number.isFinite(value)) return special(value).padStart(width);
    const { whole, fraction, exponent } = split(value, scientific ? decimals : undefined);
    const suffix = scientific ? `e${exponent[0]}${exponent.slice(1).padStart(exponentDigits, "0")}` : "";
    return `${whole}.${fraction.padEnd(decimals)}${suffix}`.padStart(width);
  };
}

function depthOf(values: NestedValues | null): number {
  return Array.isArray(values) ? 1 + depthOf(values[0]) : 0;
}

/** `indent` is the column of the items, and `width` leaves room for the brackets that close around them. */
function layOut(values: NestedValues | null, format: (value: Scalar) => string, indent: number, width: number): string {
  if (values === null) return "...";
  if (!Array.isArray(values)) return format(values as Scalar);
  const margin = " ".repeat(indent);
  const depth = depthOf(values);
  const items = values.map((item) => layOut(item, format, indent + 1, width - 1));
  if (depth > 1) return `[${items.join("\n".repeat(depth - 1) + margin)}]`;
  const lines = [items[0] ?? ""];
  for (const item of items.slice(1)) {
    const last = lines.pop()!;
    if (indent + last.length + 1 + item.length < width) lines.push(`${last} ${item}`);
    else lines.push(last.trimEnd(), item);
  }
  return `[${lines.join(`\n${margin}`)}]`;
}

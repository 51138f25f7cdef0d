import type { ModelSource, SliceSpec, TensorInfo } from "../../src/core.ts";
import { element } from "./dom.ts";

const MAX_VALUES = 2 ** 19, BINS = 64;

/** The slice that takes a tensor's first values, which lie together in its file. */
function firstValues(shape: readonly number[]): SliceSpec[] {
  const [length, ...inner] = shape, rows = Math.floor(MAX_VALUES / inner.reduce((a, b) => a * b, 1));
  if (length === undefined || rows >= length) return [];
  // Four rows end on a byte in every dtype.
  return rows < 4 ? [0, ...firstValues(inner)] : [[0, rows - rows % 4]];
}

/** Reads the values that it counts, and no others. */
export async function histogramOf(
  model: ModelSource,
  { name, shape }: TensorInfo,
  signal: AbortSignal,
): Promise<Node[]> {
  const read = (await model.read({ names: [name], slices: () => firstValues(shape), signal })).get(name)!;
  const { count, min, max, mean, std, nans, infinities } = read.stats(), bins = Array<number>(BINS).fill(0);
  if (read.dtype === "C64" || count === nans + infinities) {
    return [element("p", "", "It has no finite real value to count.")];
  }
  for (const value of read.to("F64").data) {
    if (Number.isFinite(value)) {
      bins[Math.min(BINS - 1, Math.floor(BINS * ((value / 2 - min / 2) / (max / 2 - min / 2))) || 0)]++;
    }
  }
  const tallest = Math.max(...bins),
    total = shape.reduce((a, b) => a * b, 1),
    digits = (value: number) => value.toPrecision(3);
  const bars = bins.map((height) => {
    const bar = Object.assign(element("div", ""), { title: `${height} values` });
    bar.style.height = height === 0 ? "0" : `max(1px, ${100 * height / tallest}%)`;
    return bar;
  });
  const scope = `${count < total ? `The first ${count.toLocaleString("en")} of` : "All"} ${
    total.toLocaleString("en")
  } values`;
  return [
    element("div", "bars", ...bars),
    element("div", "axis", element("span", "", digits(min)), element("span", "", digits(max))),
    element("p", "", `${scope}: mean ${digits(mean)}, deviation ${digits(std)}, ${nans} NaN, ${infinities} infinite.`),
  ];
}

import { UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { SliceSpec } from "../tensor/region.ts";

/** Reads a slice as NumPy spells it, such as `0, :4, ::-1`. */
export function parseSlice(text: string): SliceSpec[] {
  return text.replace(/^\[(.*)\]$/s, "$1").split(",").map((axis): SliceSpec => {
    if (/^\s*-?\d+\s*$/.test(axis)) return Number(axis);
    const bounds = /^(-?\d+)?:(-?\d+)?(?::(-?\d+)?)?$/.exec(axis.replaceAll(" ", ""));
    if (!bounds) throw new UsageError(`${quote(text)} is not a slice such as 0,2:8,::2.`);
    const [start, end, step] = bounds.slice(1).map((bound) => bound === undefined ? null : Number(bound));
    return [start, end, step];
  });
}

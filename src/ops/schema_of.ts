import { contentsOf, type ModelSource } from "../model/model_source.ts";
import type { Schema } from "../schema/types.ts";
import { compareNames } from "./name_order.ts";

/** Deeper steps stay together in one key. */
const MAX_DEPTH = 24;

/** The schema that a model fits exactly, with equal numbered layers as a repeat. Put names where lengths may vary. */
export function schemaOf(model: ModelSource): Schema {
  const leafOf = (name: string): Schema => {
    const { dtype, shape } = model.info(name);
    return { dtype, shape };
  };
  return groupOf([...contentsOf(model).parts.keys()].sort(compareNames), { start: 0, depth: 0, leafOf });
}

/** The schema of `names`, which share their first `depth` steps. Those end at the index `start`. */
function groupOf(
  names: readonly string[],
  { start, depth, leafOf }: { start: number; depth: number; leafOf(name: string): Schema },
): Schema {
  const branches = Map.groupBy(names, (name) => {
    const end = depth < MAX_DEPTH ? name.indexOf(".", start) : -1;
    return name.slice(start, end < 0 ? undefined : end);
  });
  const isNumbered = branches.size > 1 && [...branches.keys()].every((step, i) => step === String(i));
  const parts = [...branches].flatMap(([step, some]): [string, Schema][] => {
    // If `a.b` is a tensor and `a.b.c` is too, `b` cannot be a group, so the rest of each name stays in one key.
    const isFlat = some.some(({ length }) => length === start + step.length) || (some.length === 1 && !isNumbered);
    if (isFlat) return some.map((name) => [name.slice(start), leafOf(name)]);
    return [[step, groupOf(some, { start: start + step.length + 1, depth: depth + 1, leafOf })]];
  });
  const first = isNumbered && parts.length === branches.size && JSON.stringify(parts[0][1]);
  if (first && parts.every(([, part]) => JSON.stringify(part) === first)) {
    return { $repeat: parts.length, $each: parts[0][1] };
  }
  return Object.fromEntries(parts.map(([key, part]) => [key.replace(/^\$/, "$$$$"), part]));
}

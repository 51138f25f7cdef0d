// The search finds whatever has all the words of a query, and puts the closest names first.
import type { MetadataEntry, TensorRow } from "./viewed_model.ts";

/** Ways in which a name may match a query, best first. */
const MATCHES: readonly ((name: string, query: string) => boolean)[] = [
  (name, query) => name === query,
  (name, query) => name.toLowerCase() === query.toLowerCase(),
  (name, query) => name.toLowerCase().endsWith(`.${query.toLowerCase()}`),
];

/** Searches names, dtypes and schemes. A packed weight is also found by the name that its values have. */
export function findTensors(rows: readonly TensorRow[], query: string): TensorRow[] {
  // The name of a layer should open its weight, and not a scale that sorts before it.
  const companionsLast = rows.toSorted((a, b) => Number(a.isCompanion ?? false) - Number(b.isCompanion ?? false));
  return find(companionsLast, query, {
    namesOf: ({ name, weight }) => weight ? [name, weight.decodedName] : [name],
    textOf: ({ stored, weight }) => `${stored?.dtype ?? ""} ${weight?.scheme ?? ""}`,
  });
}

/** Searches keys and values. */
export function findMetadata(entries: readonly MetadataEntry[], query: string): MetadataEntry[] {
  return find(entries, query, { namesOf: ([key]) => [key], textOf: ([, value]) => value });
}

function find<T>(
  items: readonly T[],
  query: string,
  { namesOf, textOf }: { namesOf(item: T): string[]; textOf(item: T): string },
): T[] {
  const words = query.toLowerCase().split(/\s+/);
  const byRank = Array.from({ length: MATCHES.length + 1 }, (): T[] => []);
  for (const item of items) {
    const names = namesOf(item);
    const text = `${names.join(" ")} ${textOf(item)}`.toLowerCase();
    if (!words.every((word) => text.includes(word))) continue;
    const rank = MATCHES.findIndex((matches) => names.some((name) => matches(name, query)));
    byRank[rank < 0 ? MATCHES.length : rank].push(item);
  }
  return byRank.flat();
}

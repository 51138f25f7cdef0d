import type { Range } from "./expression.ts";

/** Ranges that are read as one. */
export interface Group<T> {
  readonly start: number;
  end: number;
  readonly members: T[];
}

/** Sorts `ranges` in place, and joins those that are at most `maxGapBytes` apart, up to `maxBytes` in a group. */
export function groupRanges<T extends Range>(
  ranges: T[],
  maxGapBytes: number,
  maxBytes = Infinity,
): Group<T>[] {
  const groups: Group<T>[] = [];
  for (const range of ranges.sort((a, b) => a.start - b.start)) {
    const last = groups.at(-1);
    if (last && range.start - last.end <= maxGapBytes && range.end - last.start <= maxBytes) {
      last.members.push(range);
      last.end = Math.max(last.end, range.end);
    } else groups.push({ start: range.start, end: range.end, members: [range] });
  }
  return groups;
}

/** A header's tensor names in their order. */
export interface Names {
  readonly list: readonly string[];
  /** A name that occurs twice, if any. */
  readonly repeated: string | undefined;
  /** The position of `name`, or -1. */
  indexOf(name: string): number;
}

/** Indexes `list` in a `Map`. */
export function mappedNames(list: readonly string[]): Names {
  const rows = new Map<string, number>();
  for (let row = 0; row < list.length; row++) rows.set(list[row], row);
  const repeated = rows.size < list.length ? list.find((name, row) => rows.get(name) !== row) : undefined;
  return { list, repeated, indexOf: (name) => rows.get(name) ?? -1 };
}

/** Indexes names whose hashes are known. For 100,000, filling a `Map` would take as long as the rest of opening. */
export function hashedNames(list: readonly string[], hashes: Int32Array, hashOf: (name: string) => number): Names {
  // Open addressing. A slot holds a position plus one.
  const slots = new Int32Array(2 ** (33 - Math.clz32(list.length)));
  const mask = slots.length - 1;
  const repeated = list[fillSlots(slots, list, hashes)];
  const indexOf = (name: string): number => {
    if (typeof name !== "string") return -1;
    const hash = hashOf(name);
    for (let slot = hash & mask;; slot = (slot + 1) & mask) {
      const row = slots[slot] - 1;
      if (row < 0 || (hashes[row] === hash && list[row] === name)) return row;
    }
  };
  return { list, repeated, indexOf };
}

/** Stops at the first name that is there already, and returns its position. */
function fillSlots(slots: Int32Array, list: readonly string[], hashes: Int32Array): number {
  const mask = slots.length - 1;
  const { length } = list;
  for (let row = 0; row < length; row++) {
    let slot = hashes[row] & mask;
    for (; slots[slot] !== 0; slot = (slot + 1) & mask) {
      if (hashes[slots[slot] - 1] === hashes[row] && list[slots[slot] - 1] === list[row]) return row;
    }
    slots[slot] = row + 1;
  }
  return length;
}

// Fuzz cases are strings with one character per byte. Each is generated from its number, so it can be reproduced.

/** Mulberry32. Gives whole numbers below its argument. */
export function randomFrom(seed) {
  return (limit) => {
    seed = seed + 0x6d2b79f5 | 0;
    let mixed = Math.imul(seed ^ seed >>> 15, 1 | seed);
    mixed = mixed + Math.imul(mixed ^ mixed >>> 7, 61 | mixed) ^ mixed;
    return Math.floor(((mixed ^ mixed >>> 14) >>> 0) / 2 ** 32 * limit);
  };
}

const EDGES = [
  "\0",
  "\x01",
  "\x7f",
  "\x80",
  "\xff",
  "\xff\xff",
  "\0\0\0\0",
  "\xff\xff\xff\xff",
  "\xff\xff\xff\x7f",
  "\xff".repeat(8),
];

/** One of `seeds` after one to three changes. `words` are pieces of the format. */
export function mutate(random, seeds, words) {
  const pick = (list) => list[random(list.length)];
  let text = pick(seeds);
  for (let left = 1 + random(3) * random(2); left > 0; left--) {
    const at = random(text.length + 1);
    const length = 1 + random(random(2) ? 4 : 40);
    const other = pick(seeds);
    const from = random(other.length);
    const tokens = [...text.matchAll(/"[^"]*"|'[^']*'|\d+|\w+/g)];
    const token = pick(tokens) ?? { 0: "", index: at };
    const edge = pick(EDGES);
    const [start, removed, inserted] = pick([
      [at, 1, String.fromCharCode((text.charCodeAt(at) || 0) ^ 1 << random(8))],
      [at, 1, String.fromCharCode(random(256))],
      [at, edge.length, edge],
      [at, length, ""],
      [at, 0, pick(words)],
      [at, random(2) * length, other.slice(from, from + length)],
      [token.index, token[0].length, pick(words)],
      [token.index, token[0].length, pick(tokens)?.[0] ?? ""],
      [random(8) ? text.length : at, Infinity, random(2) ? "" : pick(words)],
    ]);
    text = text.slice(0, start) + inserted + text.slice(start + removed);
  }
  return text;
}

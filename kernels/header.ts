// AssemblyScript, and a module of its own, so that opening a file does not compile the other kernels. It cuts a window of a
// header into entries. The caller checks the forms and decodes the names.

const QUOTE: u8 = 0x22, COMMA: u8 = 0x2c, SPACE: u8 = 0x20, ZERO: u8 = 0x30, OPEN_ARRAY: u8 = 0x5b;
/** `]}`, as 16 bits. */
const ENTRY_END: u16 = 0x7d5d;
const FORM_SLOTS: u32 = 512, MAX_DIGITS: usize = 15;

/** The header's text. A quote, two `[` and zeros must follow it, which end every search. */
export const WINDOW: usize = 0x24000, WINDOW_BYTES: usize = 0x20000;
/** For each entry: its two offsets, the hash of its name, and the number of its form. */
export const OFFSETS: usize = 0, HASHES: usize = 0x10000, FORM_IDS: usize = 0x14000;
/** Where the text of each form starts and ends. That is all between a name and its offsets. */
export const SPANS: usize = 0x18000;
const SLOTS: usize = 0x20000, MAX_ENTRIES: u32 = 0x1000;
/** The names, each followed by a quote, which none of them holds. */
export const NAMES: usize = 0x45000;

/** Where the last whole entry ends, how long the names are, and how many forms there are. */
export let position: usize = 0, namesLength: usize = 0, formCount: u32 = 0;

/** `secret` is odd, and unknown to a file's author, who could otherwise choose names that all collide. */
export function hashOf(start: usize, end: usize, secret: u64): u32 {
  let hash = secret;
  for (; start + 4 <= end; start += 4) hash = rotl<u64>((hash ^ load<u32>(start)) * secret, 32);
  const rest = <u64> load<u32>(start) & ((<u64> 1 << (8 * (end - start))) - 1);
  return <u32> ((rotl<u64>((hash ^ rest) * secret, 32) * secret) >> 32);
}

/** Copies a name, and returns where it stops: at a quote, a backslash or a control character. */
function copyName(at: usize, to: usize): usize {
  let mask = 0;
  for (; mask == 0; at += 16, to += 16) {
    const text = v128.load(at);
    v128.store(to, text);
    const stops = v128.or(i8x16.eq(text, i8x16.splat(QUOTE)), i8x16.eq(text, i8x16.splat(0x5c)));
    mask = i8x16.bitmask(v128.or(stops, i8x16.lt_u(text, i8x16.splat(SPACE))));
  }
  return at - 16 + ctz(mask);
}

function afterBracket(at: usize): usize {
  let mask = 0;
  for (; mask == 0; at += 16) mask = i8x16.bitmask(i8x16.eq(v128.load(at), i8x16.splat(OPEN_ARRAY)));
  return at - 15 + ctz(mask);
}

/** The text of a form has more than 16 bytes, or else it is refused later. */
function isSame(left: usize, right: usize, length: usize): bool {
  let differences = v128.xor(v128.load(left + length - 16), v128.load(right + length - 16));
  for (let i: usize = 0; i + 16 < length; i += 16) {
    differences = v128.or(differences, v128.xor(v128.load(left + i), v128.load(right + i)));
  }
  return !v128.any_true(differences);
}

/** A form that has lost its slot to another is just listed again. */
function formOf(start: usize, shape: usize, end: usize): u32 {
  const slot = SLOTS + 4 * <usize> (hashOf(shape - 16, min(end, shape + 16), 0x9e3779b97f4a7c15) % FORM_SLOTS);
  const known = load<u32>(slot), from = load<usize>(SPANS + 8 * known), to = load<usize>(SPANS + 8 * known, 4);
  if (known < formCount && to - from == end - start && isSame(from, start, end - start)) return known;
  store<usize>(SPANS + 8 * formCount, start);
  store<usize>(SPANS + 8 * formCount, end, 4);
  store<u32>(slot, formCount);
  return formCount++;
}

/** Stores a whole number at `to`, and returns where it ends, or 0 if there is none. */
function readInteger(start: usize, to: usize): usize {
  let at = start, value: u64 = 0;
  for (let digit: u32; (digit = <u32> load<u8>(at) - ZERO) < 10; at++) value = value * 10 + digit;
  store<f64>(to, <f64> <i64> value);
  return at == start || at - start > MAX_DIGITS || (load<u8>(start) == ZERO && at > start + 1) ? 0 : at;
}

/** Skips a comma and the space that Python puts after it. Returns 0 if there is no comma. */
function afterComma(at: usize): usize {
  return at == 0 || load<u8>(at) != COMMA ? 0 : at + 1 + usize(load<u8>(at + 1) == SPACE);
}

/**
 * Takes whole entries from the `length` bytes of the window, and returns how many. Their forms are numbered from
 * `firstForm`. If that is 0, the window starts with a header's first entry, and else with a comma.
 */
export function scan(length: usize, firstForm: u32, secret: u64): u32 {
  const end = WINDOW + length;
  let count: u32 = 0;
  position = WINDOW;
  namesLength = formCount = 0;
  for (; count < MAX_ENTRIES; count++) {
    const start = firstForm + count == 0 ? position : afterComma(position);
    if (start == 0 || start >= end || load<u8>(start) != QUOTE) break;
    const nameEnd = copyName(start + 1, NAMES + namesLength);
    if (nameEnd >= end || load<u8>(nameEnd) != QUOTE) break;
    const shape = afterBracket(nameEnd), offsets = afterBracket(shape);
    const second = afterComma(readInteger(offsets, OFFSETS + 16 * count));
    const last = second && readInteger(second, OFFSETS + 16 * count + 8);
    if (last == 0 || load<u16>(last) != ENTRY_END) break;
    store<u32>(HASHES + 4 * count, hashOf(start + 1, nameEnd, secret));
    store<u32>(FORM_IDS + 4 * count, firstForm + formOf(nameEnd + 1, shape, offsets));
    namesLength += nameEnd - start;
    position = last + 2;
  }
  return count;
}

// AssemblyScript, and a module of its own, so that opening a file does not compile the other kernels. It cuts a window of a
// header into entries. The caller checks the forms and decodes the names.

const QUOTE: u8 = 0x22;
const COMMA: u8 = 0x2c;
const SPACE: u8 = 0x20;
const ZERO: u8 = 0x30;
const OPEN_ARRAY: u8 = 0x5b;
const CLOSE_OBJECT: u8 = 0x7d;
/** The first `o` of an entry is that of `data_offsets`. */
const LETTER_O: u8 = 0x6f;
const FORM_SLOTS: u32 = 512;
const MAX_DIGITS: usize = 15;

/** The header's text. A zero and a `}` must follow it, which end every search. */
export const WINDOW: usize = 0x24000;
export const WINDOW_BYTES: usize = 0x20000;
/** For each entry: its two offsets, the hash of its name, and the number of its form. */
export const OFFSETS: usize = 0;
export const HASHES: usize = 0x10000;
export const FORM_IDS: usize = 0x14000;
const FORM_STARTS: usize = 0x18000;
const SLOTS: usize = 0x20000;
const MAX_ENTRIES: u32 = 0x1000;
/** The names, each followed by a quote, which none of them holds. */
export const NAMES: usize = 0x45000;
/** The text of each form: an entry without its name and the numbers of its offsets. Each ends at its only `}`. */
export const FORMS: usize = 0x66000;

/** Where the last whole entry ends, and how long the names and the forms are. */
export let position: usize = 0;
export let namesLength: usize = 0;
export let formsLength: usize = 0;
let formCount: u32 = 0;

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
  for (; mask == 0; at += 16) {
    const text = v128.load(at);
    v128.store(to, text);
    const stops = v128.or(i8x16.eq(text, i8x16.splat(QUOTE)), i8x16.eq(text, i8x16.splat(0x5c)));
    mask = i8x16.bitmask(v128.or(stops, i8x16.lt_u(text, i8x16.splat(SPACE))));
    to += 16;
  }
  return at - 16 + ctz(mask);
}

/** Copies text, and returns where it stops: at `byte`, or at the end of an object. */
function copyUntil(at: usize, to: usize, byte: u8): usize {
  let mask = 0;
  for (; mask == 0; at += 16) {
    const text = v128.load(at);
    v128.store(to, text);
    mask = i8x16.bitmask(v128.or(i8x16.eq(text, i8x16.splat(byte)), i8x16.eq(text, i8x16.splat(CLOSE_OBJECT))));
    to += 16;
  }
  return at - 16 + ctz(mask);
}

/** Compares at least 16 bytes. No valid form is shorter, and the caller refuses an invalid one. */
function isSame(left: usize, right: usize, length: usize): bool {
  let differences = v128.xor(v128.load(left + length - 16), v128.load(right + length - 16));
  for (let i: usize = 0; i + 16 < length; i += 16) {
    differences = v128.or(differences, v128.xor(v128.load(left + i), v128.load(right + i)));
  }
  return !v128.any_true(differences);
}

/**
 * Returns the number of the form whose text has just been appended to `FORMS`, or that of an earlier equal one. The hash
 * table keeps one form per slot, so after a collision a form is listed twice, which is harmless.
 */
function formOf(length: usize): u32 {
  const start = FORMS + formsLength;
  let mixed = i64x2.splat(0);
  v128.store(start + length, mixed);
  for (let i: usize = 0; i < length; i += 16) {
    mixed = i64x2.add(i64x2.add(i64x2.shl(mixed, 5), mixed), v128.load(start + i));
  }
  const hash = <u64> (i64x2.extract_lane(mixed, 0) + 31 * i64x2.extract_lane(mixed, 1)) * 0x9e3779b97f4a7c15;
  const slot = SLOTS + 4 * (<u32> (hash >> 55) % FORM_SLOTS);
  const known = load<u32>(slot);
  store<usize>(FORM_STARTS + 4 * formCount, start);
  const from = load<usize>(FORM_STARTS + 4 * known);
  const to = load<usize>(FORM_STARTS + 4 * known, 4);
  if (known < formCount && to - from == length && isSame(from, start, length)) return known;
  formsLength += length;
  store<u32>(slot, formCount);
  return formCount++;
}

function isSpace(byte: u64): bool {
  // One bit each for the tab, the line feed, the carriage return and the space.
  return byte <= SPACE && (0x100002600 >> byte & 1) != 0;
}

function afterSpace(at: usize): usize {
  while (isSpace(load<u8>(at))) at++;
  return at;
}

/** Stores a whole number at `to`, and returns where the next token starts, or 0 if there is no number. */
function readInteger(start: usize, to: usize): usize {
  let at = start;
  let value: u64 = 0;
  for (;; at++) {
    const digit = <u32> load<u8>(at) - ZERO;
    if (digit >= 10) break;
    value = value * 10 + digit;
  }
  store<f64>(to, <f64> <i64> value);
  return at == start || at - start > MAX_DIGITS || (load<u8>(start) == ZERO && at > start + 1) ? 0 : afterSpace(at);
}

/** Where the token after a comma starts, or 0 if there is no comma. */
function afterComma(at: usize): usize {
  return at == 0 || load<u8>(at) != COMMA ? 0 : afterSpace(at + 1);
}

/**
 * Takes whole entries from the `length` bytes of the window, and returns how many. Their forms are numbered from
 * `firstForm`. If that is 0, the window starts with an entry, and else with the comma before one.
 */
export function scan(length: usize, firstForm: u32, secret: u64): u32 {
  const end = WINDOW + length;
  let count: u32 = 0;
  position = WINDOW;
  namesLength = 0;
  formsLength = 0;
  formCount = 0;
  for (; count < MAX_ENTRIES; count++) {
    const start = firstForm + count == 0 ? position : afterComma(afterSpace(position));
    if (start == 0 || load<u8>(start) != QUOTE) break;
    const nameEnd = copyName(start + 1, NAMES + namesLength);
    if (load<u8>(nameEnd) != QUOTE) break;
    // Adding `shift` to a place in the entry gives its place in the form.
    const shift = FORMS + formsLength - (nameEnd + 1);
    const key = copyUntil(nameEnd + 1, nameEnd + 1 + shift, LETTER_O);
    const bracket = copyUntil(key, key + shift, OPEN_ARRAY);
    if (load<u8>(bracket) != OPEN_ARRAY) break;
    const second = afterComma(readInteger(afterSpace(bracket + 1), OFFSETS + 16 * count));
    const rest = second && readInteger(second, OFFSETS + 16 * count + 8);
    const close = rest && copyUntil(rest, bracket + 1 + shift, CLOSE_OBJECT);
    if (close == 0 || close >= end) break;
    store<u32>(HASHES + 4 * count, hashOf(start + 1, nameEnd, secret));
    store<u32>(FORM_IDS + 4 * count, firstForm + formOf(bracket - nameEnd + close + 1 - rest));
    namesLength += nameEnd - start;
    position = close + 1;
  }
  return count;
}

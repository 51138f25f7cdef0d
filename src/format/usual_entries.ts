// A fast path for the entries that nearly all writers make, in a long header. A wasm kernel is fast from its first call,
// while JavaScript would still be waiting for its compiler.
import { type Dtype, DTYPES } from "./dtype.ts";
import type { Form, MatchedEntries } from "./entries.ts";
import { matchLongHeader } from "./long_header.ts";
import { byteLengthOf } from "./shape.ts";

/** Compiling the kernel pays once headers add up to this, and calling it pays for all but the shortest. */
const COMPILE_BYTES = 2 ** 17;
const CALL_BYTES = 2 ** 13;
/** A header with more forms than this probably has one for each tensor, and looking them up would gain nothing. */
const MAX_SHARED_FORMS = 4096;

/**
 * An entry without its name and the numbers of its offsets.
 * The offsets are the first field or the last, and the dtype is on either side of the shape.
 */
const FORM = spaced(
  /^ : \{ ("data_offsets" : \[\] , )?(?:"dtype" : "(\w+)" , )?"shape" : (\[ (?:(?:0|[1-9]\d{0,14}) (?:, (?=\d)|(?=\])))*\]) (?:, "dtype" : "(\w+)" )?(, "data_offsets" : \[\] )?$/,
);

let seenBytes = 0;
/** The forms of the last short header. The shards of a model have much the same ones. */
let lastForms: ReadonlyMap<string, Form | undefined> | undefined;

/** Counts a header of this length, and says whether `matchEntries` is worth trying on it. */
export function paysToMatch(byteLength: number): boolean {
  seenBytes += byteLength;
  return seenBytes > COMPILE_BYTES && byteLength > CALL_BYTES;
}

/** Each space in `pattern` stands for any white space of JSON's, or none. */
function spaced(pattern: RegExp): RegExp {
  return new RegExp(pattern.source.replaceAll(" ", "[ \\t\\n\\r]*"), pattern.flags);
}

/**
 * The entries that `rest` starts with, up to one that is unusual or wrong. It reports nothing, and compares no names.
 */
export function matchEntries(rest: Uint8Array): MatchedEntries | undefined {
  const known = new Map<string, Form | undefined>();
  const run = matchLongHeader(rest, (text) => {
    if (known.size > MAX_SHARED_FORMS) return parseForm(text);
    const form = known.get(text) ?? lastForms?.get(text) ?? parseForm(text);
    known.set(text, form);
    return form;
  });
  if (rest.length <= COMPILE_BYTES) lastForms = known;
  return run;
}

function parseForm(text: string): Form | undefined {
  const match = FORM.exec(text);
  const hasEachOnce = match && !match[1] !== !match[5] && !match[2] !== !match[4];
  const dtype = hasEachOnce && DTYPES[DTYPES.indexOf((match[2] ?? match[4]) as Dtype)];
  if (!dtype) return undefined;
  const shape = JSON.parse(match[3]);
  return { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
}

// A short cut for the entries that nearly all writers make. On its first run JavaScript is still waiting for its compiler,
// while a regular expression, or for a long header a kernel, is fast from the start.
import { type Dtype, DTYPES } from "./dtype.ts";
import type { Form, Run } from "./entries.ts";
import { matchLongHeader } from "./long_header.ts";
import { byteLengthOf } from "./shape.ts";

/** Compiling the kernel pays once headers add up to this, and calling it pays for all but the shortest. */
const COMPILE_BYTES = 2 ** 17;
const CALL_BYTES = 2 ** 13;
/** A header with more forms than this probably has one for each tensor, and looking them up would gain nothing. */
const MAX_SHARED_FORMS = 4096;

/** A name without escapes, the text up to the offsets, two offsets below 2^53, the rest, and any comma. */
const ENTRY = spaced(
  // deno-lint-ignore no-control-regex
  /"([^"\\\0-\x1f\ufffd]*)"([^o}]*o[^[}]*\[) (0|[1-9]\d{0,14}) , (0|[1-9]\d{0,14}) (\][^}]*)\}( , )?/y,
);
/** Those two texts together. The offsets are the first field or the last, and the dtype is on either side of the shape. */
const FORM = spaced(
  /^ : \{ ("data_offsets" : \[\] , )?(?:"dtype" : "(\w+)" , )?"shape" : (\[ (?:(?:0|[1-9]\d{0,14}) (?:, (?=\d)|(?=\])))*\]) (?:, "dtype" : "(\w+)" )?(, "data_offsets" : \[\] )?$/,
);

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
let seenBytes = 0;
/** The forms of the last short header. The shards of a model have much the same ones. */
let lastForms: ReadonlyMap<string, Form | undefined> | undefined;

/** Each space in `pattern` stands for any white space of JSON's, or none. */
function spaced(pattern: RegExp): RegExp {
  return new RegExp(pattern.source.replaceAll(" ", "[ \\t\\n\\r]*"), pattern.flags);
}

/** The entries that `rest` starts with, up to one that is unusual or wrong. It reports nothing, and compares no names. */
export function matchEntries(rest: Uint8Array): Run | undefined {
  const known = new Map<string, Form | undefined>();
  const formOf = (text: string): Form | undefined => {
    if (known.size > MAX_SHARED_FORMS) return parseForm(text);
    return known.get(text) ?? known.set(text, lastForms?.get(text) ?? parseForm(text)).get(text);
  };
  seenBytes += rest.length;
  const isLong = seenBytes > COMPILE_BYTES && rest.length > CALL_BYTES;
  const run = (isLong ? matchLongHeader : matchShortHeader)(rest, formOf);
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

function matchShortHeader(rest: Uint8Array, formOf: (text: string) => Form | undefined): Run | undefined {
  const text = decoder.decode(rest);
  const list: string[] = [];
  const forms: Form[] = [];
  const offsets: number[] = [];
  let end = 0;
  ENTRY.lastIndex = 0;
  for (let match = ENTRY.exec(text); match; match = ENTRY.exec(text)) {
    const form = formOf(match[2] + match[5]);
    if (!form) break;
    list.push(match[1]);
    forms.push(form);
    offsets.push(+match[3], +match[4]);
    end = ENTRY.lastIndex - (match[6]?.length ?? 0);
    if (!match[6]) break;
  }
  const byteLength = text.length === rest.length ? end : new TextEncoder().encode(text.slice(0, end)).length;
  return end > 0 ? { list, formAt: (row) => forms[row], offsets, byteLength } : undefined;
}

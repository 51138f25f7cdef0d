// A short cut for the headers that nearly all writers make. On its first run JavaScript is still waiting for its compiler,
// while a regular expression, or for a long header a kernel, is fast from the start.
import { type Dtype, DTYPES } from "./dtype.ts";
import type { Columns, Form } from "./entries.ts";
import { matchLongHeader } from "./long_header.ts";
import { mappedNames } from "./names.ts";
import { byteLengthOf } from "./shape.ts";

/** Compiling the kernel pays once headers add up to this, and calling it pays for all but the shortest. */
const COMPILE_BYTES = 2 ** 17, CALL_BYTES = 2 ** 13;
/** A name without escapes, its form, two offsets below 2^53, and what follows. */
const ENTRY =
  // deno-lint-ignore no-control-regex
  /"([^"\\\0-\x1f\ufffd]*)"([^[]*\[[^[]*\[)(0|[1-9]\d{0,14}), ?(0|[1-9]\d{0,14})\]\}(?:, ?|(\} *$))/y;
/** All between a name and its offsets, with or without the spaces that Python adds. The dtype may follow the shape. */
const FORM =
  /^: ?\{(?:"dtype": ?"(\w+)", ?)?"shape": ?(\[(?:(?:0|[1-9]\d{0,14})(?:, ?(?=\d)|(?=\])))*\]), ?(?:"dtype": ?"(\w+)", ?)?"data_offsets": ?\[$/;

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
let seenBytes = 0;

/** The entries in the rest of a header, or `undefined` if anything in it is unusual or wrong. It reports nothing. */
export function matchEntries(rest: Uint8Array, reserved: string): Columns | undefined {
  const known = new Map<string, Form>();
  const formOf = (text: string): Form | undefined => {
    let form = known.get(text);
    const match = !form && FORM.exec(text);
    const dtype = match && !(match[1] && match[3]) && DTYPES[DTYPES.indexOf((match[1] ?? match[3]) as Dtype)];
    if (!dtype) return form;
    const shape = JSON.parse(match[2]);
    known.set(text, form = { dtype, shape, byteLength: byteLengthOf(dtype, shape) });
    return form;
  };
  const isLong = (seenBytes += rest.length) > COMPILE_BYTES && rest.length > CALL_BYTES;
  const columns = (isLong ? matchLongHeader : matchShortHeader)(rest, formOf);
  return columns && columns.names.repeated === undefined && columns.names.indexOf(reserved) < 0 ? columns : undefined;
}

function matchShortHeader(rest: Uint8Array, formOf: (text: string) => Form | undefined): Columns | undefined {
  const text = decoder.decode(rest), list: string[] = [], forms: Form[] = [], offsets: number[] = [];
  ENTRY.lastIndex = 0;
  for (let match, form; (match = ENTRY.exec(text)) && (form = formOf(match[2]));) {
    list.push(match[1]);
    forms.push(form);
    offsets.push(+match[3], +match[4]);
    if (match[5] !== undefined) return { names: mappedNames(list), formAt: (row) => forms[row], offsets };
  }
}

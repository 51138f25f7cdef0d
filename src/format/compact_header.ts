// A short cut for the headers that nearly all writers make. On its first run JavaScript is still waiting for its compiler,
// while a regular expression, or for a long header a kernel, is fast from the start.
import { type Dtype, DTYPES } from "./dtype.ts";
import type { Columns, Form } from "./entries.ts";
import { CLOSE_OBJECT, COMMA } from "./json_scanner.ts";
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
/** A header with more forms than this probably has one for each tensor, and looking them up would gain nothing. */
const MAX_SHARED_FORMS = 4096;
/** Longer metadata is left to the scanner. */
const SHORT_METADATA_BYTES = 256;
const SPACE = 0x20;

/** The start of a header, up to its first tensor. */
export interface Start {
  readonly metadata: Readonly<Record<string, string>> | undefined;
  /** Whether a member follows, at `position`. */
  readonly more: boolean;
  readonly position: number;
}

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
let seenBytes = 0;
/** The forms of the last short header. The shards of a model have much the same ones. */
let lastForms: ReadonlyMap<string, Form | undefined> | undefined;

/** The start of a header that opens with a tensor, or with a few plain words of metadata under `key`. */
export function matchMetadata(header: Uint8Array, key: string): Start | undefined {
  const end = header.subarray(0, SHORT_METADATA_BYTES).indexOf(CLOSE_OBJECT) + 1;
  const text = decoder.decode(header.subarray(0, end));
  if (!text.startsWith(`{"${key}":`)) {
    return text.startsWith('{"') ? { metadata: undefined, more: true, position: 1 } : undefined;
  }
  const metadata = header[end] === COMMA && parsePlain(text.slice(key.length + 4));
  if (!metadata) return undefined;
  for (const name in Object.setPrototypeOf(metadata, null)) if (typeof metadata[name] !== "string") return undefined;
  const position = end + (header[end + 1] === SPACE ? 2 : 1);
  return { metadata: Object.freeze(metadata as Record<string, string>), more: true, position };
}

/** The object in `text` if it is spelled as `JSON.stringify` would, but for spaces. Parsing has then hidden nothing. */
function parsePlain(text: string): Record<string, unknown> | undefined {
  if (text.includes("\\") || text.includes("\ufffd")) return undefined;
  try {
    const value = JSON.parse(text);
    const spelled = JSON.stringify(value);
    return spelled === text || spelled.replaceAll(" ", "") === text.replaceAll(" ", "") ? value : undefined;
  } catch {
    return undefined;
  }
}

function parseForm(text: string): Form | undefined {
  const match = FORM.exec(text);
  const dtype = match && !(match[1] && match[3]) && DTYPES[DTYPES.indexOf((match[1] ?? match[3]) as Dtype)];
  if (!dtype) return undefined;
  const shape = JSON.parse(match[2]);
  return { dtype, shape, byteLength: byteLengthOf(dtype, shape) };
}

/** The entries in the rest of a header, or `undefined` if anything in it is unusual or wrong. It reports nothing. */
export function matchEntries(rest: Uint8Array, reserved: string): Columns | undefined {
  const known = new Map<string, Form | undefined>();
  const formOf = (text: string): Form | undefined => {
    if (known.size > MAX_SHARED_FORMS) return parseForm(text);
    return known.get(text) ?? known.set(text, lastForms?.get(text) ?? parseForm(text)).get(text);
  };
  const isLong = (seenBytes += rest.length) > COMPILE_BYTES && rest.length > CALL_BYTES;
  const columns = (isLong ? matchLongHeader : matchShortHeader)(rest, formOf);
  if (rest.length <= COMPILE_BYTES) lastForms = known;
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

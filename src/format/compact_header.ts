// A short cut for the headers that nearly all writers make. The first time it runs, the scanner takes five times as long
// as a regular expression, which is native code from the start. On long headers the scanner is the faster of the two.
import { type Dtype, DTYPES } from "./dtype.ts";
import type { Columns, Form } from "./entries.ts";
import { byteLengthOf } from "./shape.ts";

const MAX_BYTES = 2 ** 18;
/** A name without escapes, the three fields in the reference's order with numbers below 2^53, and what follows. */
const ENTRY =
  // deno-lint-ignore no-control-regex
  /"([^"\\\0-\x1f\ufffd]*)":\{"dtype":"(\w+)","shape":(\[(?:(?:0|[1-9]\d{0,14})(?:,(?!\])|(?=\])))*\]),"data_offsets":\[(0|[1-9]\d{0,14}),(0|[1-9]\d{0,14})\]\}(?:,|(\} *$))/y;

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** The entries in the rest of a header, or `undefined` if anything in it is unusual or wrong. It reports nothing. */
export function matchEntries(rest: Uint8Array, reserved: string): Columns | undefined {
  if (rest.length > MAX_BYTES) return undefined;
  const text = decoder.decode(rest), rows = new Map<string, number>(), known = new Map<string, Form>();
  const list: string[] = [], forms: Form[] = [], offsets: number[] = [];
  ENTRY.lastIndex = 0;
  for (let match; (match = ENTRY.exec(text));) {
    const key = match[2] + match[3];
    let form = known.get(key);
    if (!form) {
      const dtype = DTYPES[DTYPES.indexOf(match[2] as Dtype)], shape = JSON.parse(match[3]);
      if (!dtype) return undefined;
      known.set(key, form = { dtype, shape, byteLength: byteLengthOf(dtype, shape) });
    }
    rows.set(match[1], list.length);
    list.push(match[1]);
    forms.push(form);
    offsets.push(+match[4], +match[5]);
    if (match[6] === undefined) continue;
    const names = { list, indexOf: (name: string) => rows.get(name) ?? -1 };
    return rows.size === list.length && !rows.has(reserved) ? { names, forms, offsets } : undefined;
  }
}

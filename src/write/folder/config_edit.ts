// Editing a configuration in place, so that its order, its spacing and the spelling of its numbers stay as they were.

import type { Dtype } from "../../format/dtype.ts";
import { CLOSE_ARRAY, CLOSE_OBJECT, JsonScanner, OPEN_ARRAY, OPEN_OBJECT, QUOTE } from "../../format/json_scanner.ts";
import { BYTE_ORDER_MARK } from "../../format/shard_index.ts";
import type { ConfigEdit } from "../../model/config_edit.ts";
import { SECTION_KEYS } from "../../quantized/settings.ts";

/** A member of a JSON object, and the range of its bytes. */
interface MemberRange {
  readonly key: string;
  readonly start: number;
  readonly end: number;
  readonly isRemoved: boolean;
}

/** How PyTorch spells the dtypes that a model can be loaded in. */
const TORCH_NAMES: Partial<Record<Dtype, string>> = {
  F64: "float64",
  F32: "float32",
  F16: "float16",
  BF16: "bfloat16",
};
const FLOAT_NAME = /^(torch\.)?(?:b?float16|float32|float64|half|float|double)$/;
const DTYPE_KEYS = ["dtype", "torch_dtype"];
/** This key names the weights' file. It is removed, since the output has the usual name. */
const FILE_KEY = "transformers_weights";
/** In `text_config`, this key names the class of the language model, and not that of the whole. */
const CLASSES_KEY = "architectures";
const MAX_DEPTH = 64;

/** The new bytes of a configuration, and the changes in words. Throws a `Fault` if it is not a JSON object. */
export function editConfig(
  bytes: Uint8Array,
  { dtype, isMixed, isDequantized, values = {} }: ConfigEdit,
): { bytes: Uint8Array; changes: string[] } {
  const json = new JsonScanner(bytes, { nonFinite: true });
  const name = dtype && TORCH_NAMES[dtype];
  const splices: { start: number; end: number; text: string }[] = [];
  const changes = new Set<string>();

  function visitObject(depth: number, isDtype: boolean, takesValues = depth === 0): void {
    const members: MemberRange[] = [];
    json.expect(OPEN_OBJECT);
    for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
      const start = nextTokenAt();
      const key = json.key();
      const isSection = SECTION_KEYS.includes(key);
      const isSet = takesValues && Object.hasOwn(values, key) && (depth === 0 || !(isSection || key === CLASSES_KEY));
      const valueStart = nextTokenAt();
      const isRemoved = !isSet && (isSection ? isDequantized === true : depth === 0 && key === FILE_KEY);
      if (isRemoved) changes.add(`removed ${key}`);
      // The dtypes in a quantization section describe its scales and its arithmetic, so they are not changed.
      if (isSection || isRemoved || isSet) json.skip(depth + 1);
      else if (depth === 0 && key === "text_config" && json.peek() === OPEN_OBJECT) visitObject(1, false, true);
      else visit(depth + 1, isDtype || DTYPE_KEYS.includes(key));
      if (isSet) splices.push({ start: valueStart, end: json.position, text: textOf(key, values[key]) });
      members.push({ key, start, end: json.position, isRemoved });
    }
    const has = (...keys: string[]): boolean => members.some(({ key }) => keys.includes(key));
    const lacksDtype = name && isMixed && has("model_type") && !has(...DTYPE_KEYS);
    const added = depth > 0
      ? []
      : Object.entries({ ...lacksDtype && { dtype: name }, ...values }).filter(([key]) => !has(key));
    if (added.length > 0) {
      const last = members.findLast(({ isRemoved }) => !isRemoved);
      const at = last?.end ?? json.position - 1;
      const text = added.map(([key, value]) => `\n  "${key}": ${textOf(key, value)}`).join(",");
      splices.push({ start: at, end: at, text: last ? `,${text}` : text });
    }
    // A member goes with the comma after it, or with the one before it if nothing that stays comes later.
    const lastKept = members.findLastIndex(({ isRemoved }) => !isRemoved);
    members.forEach(({ start, end, isRemoved }, i) => {
      if (isRemoved && i < lastKept) splices.push({ start, end: members[i + 1].start, text: "" });
      else if (isRemoved) splices.push({ start: members[i - 1]?.end ?? start, end, text: "" });
    });
  }

  /** Skips white space, and gives the position after it. */
  function nextTokenAt(): number {
    json.peek();
    return json.position;
  }

  function textOf(key: string, value: unknown): string {
    changes.add(typeof value === "object" ? `set ${key}` : `set ${key} to ${value}`);
    return JSON.stringify(value, null, 2).replaceAll("\n", "\n  ");
  }

  function visit(depth: number, isDtype: boolean): void {
    if (json.peek() === OPEN_OBJECT && depth < MAX_DEPTH) return visitObject(depth, isDtype);
    if (depth < MAX_DEPTH && json.take(OPEN_ARRAY)) {
      for (let more = !json.take(CLOSE_ARRAY); more; more = json.more(CLOSE_ARRAY)) visit(depth + 1, false);
    } else if (isDtype && name && json.peek() === QUOTE) {
      const start = json.position;
      const [old, prefix = ""] = FLOAT_NAME.exec(json.string()) ?? [];
      if (old === undefined || old === prefix + name) return;
      splices.push({ start, end: json.position, text: `"${prefix}${name}"` });
      changes.add(`set the dtype to ${name}`);
    } else json.skip(depth);
  }

  if (String(bytes.subarray(0, 3)) === BYTE_ORDER_MARK) {
    json.position = 3;
    splices.push({ start: 0, end: 3, text: "" });
    changes.add("removed the byte-order mark, which Python refuses");
  }
  visitObject(0, false);
  if (json.peek() >= 0) throw json.unexpected("the end");
  let done = 0;
  const pieces = splices.sort((a, b) => a.start - b.start || a.end - b.end).flatMap(({ start, end, text }) => {
    const kept = bytes.subarray(done, start);
    done = end;
    return [kept, Buffer.from(text)];
  });
  return { bytes: Buffer.concat([...pieces, bytes.subarray(done)]), changes: [...changes] };
}

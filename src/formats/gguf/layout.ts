// Lays out GGUF files: the header, and each tensor's data with the padding after it. It mirrors gguf.ts.

import { Buffer } from "node:buffer";
import { Fault } from "../../format/errors.ts";
import { roundUp, sumOf } from "../../format/shape.ts";
import { groupIntoShards } from "../../format/shard_index.ts";
import type { Unresolved } from "../../listing/part.ts";
import { rawBytesAt } from "../../tensor/expression.ts";
import { DEFAULT_ALIGNMENT, GGUF_MAGIC } from "./gguf.ts";
import { GGML_TYPES } from "./types.ts";
import { encodeString, encodeValue } from "./value_writer.ts";

/** A tensor that is to be written. */
export interface GgufTensor {
  readonly name: string;
  /** Outermost axis first. */
  readonly shape: readonly number[];
  /** The name of its type in ggml. */
  readonly type: string;
  readonly data: Unresolved;
}

/** What a GGUF model holds. */
export interface GgufContents {
  /** The encoded values, by their keys. */
  readonly values: ReadonlyMap<string, Uint8Array>;
  readonly tensors: readonly GgufTensor[];
}

/** One file. Its `data` follows its header with no gaps. */
export interface GgufFileLayout {
  readonly header: Uint8Array;
  readonly data: readonly { readonly name: string; readonly content: Unresolved }[];
}

const VERSION = 3;
/** llama.cpp counts the parts in 16 bits. */
const MAX_PARTS = 2 ** 16 - 1;
const TYPE_IDS = new Map(Array.from(GGML_TYPES, ([id, { name }]) => [name, id]));

/** The files of a model that has at most `maxBytes` of tensors in each. Only the first has the model's keys. */
export function layOutGguf({ values, tensors }: GgufContents, maxBytes = Infinity): GgufFileLayout[] {
  const parts = groupIntoShards(tensors.map((tensor) => ({ ...tensor, byteLength: tensor.data.byteLength })), maxBytes);
  if (parts.length === 1) return [layOutFile({ values, tensors })];
  if (parts.length > MAX_PARTS) {
    throw new Fault("unsupported-job", `it would have ${parts.length} parts, and GGUF allows ${MAX_PARTS}.`);
  }
  return parts.map((part, index) => {
    const own = new Map(index === 0 ? values : []);
    own.set("split.no", encodeValue({ type: "u16", value: index }));
    own.set("split.count", encodeValue({ type: "u16", value: parts.length }));
    own.set("split.tensors.count", encodeValue({ type: "i32", value: tensors.length }));
    return layOutFile({ values: own, tensors: part });
  });
}

function layOutFile({ values, tensors }: GgufContents): GgufFileLayout {
  const fields: Uint8Array[] = [
    Buffer.from(GGUF_MAGIC),
    field("u32", VERSION),
    field("u64", tensors.length),
    field("u64", values.size),
  ];
  for (const [key, value] of values) fields.push(encodeString(key), value);
  const data: GgufFileLayout["data"][number][] = [];
  let byteOffset = 0;
  for (const { name, shape, type, data: content } of tensors) {
    fields.push(encodeString(name), field("u32", shape.length));
    for (const length of shape.toReversed()) fields.push(field("u64", length));
    fields.push(field("u32", TYPE_IDS.get(type)!), field("u64", byteOffset));
    const padding = paddingAfter(content.byteLength);
    data.push({ name, content });
    if (padding.length > 0) data.push({ name, content: rawBytesAt(padding, 0, padding.length) });
    byteOffset += content.byteLength + padding.length;
  }
  fields.push(paddingAfter(sumOf(fields.map(({ length }) => length))));
  return { header: Buffer.concat(fields), data };
}

/** A number without the ID of its type. */
function field(type: string, value: number): Uint8Array {
  return encodeValue({ type, value }).subarray(4);
}

function paddingAfter(byteLength: number): Uint8Array {
  return new Uint8Array(roundUp(byteLength, DEFAULT_ALIGNMENT) - byteLength);
}

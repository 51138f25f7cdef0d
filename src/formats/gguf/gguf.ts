// GGUF, the format of llama.cpp: typed metadata, a list of tensors, and their data.
import type { Resolved } from "../../engine/source.ts";
import { elementCount, roundUp } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { applied } from "../../tensor/apply.ts";
import { rawBytesAt } from "../../tensor/expression.ts";
import { denseStrides } from "../../tensor/strides.ts";
import { type CheckpointTensor, toSize, toSizes } from "../array.ts";
import { type Container, type ContainerEntry, emptyContainer } from "../container.ts";
import { Cursor, type Extent, partOf } from "../extent.ts";
import { corrupt, LIMITS, overLimit, unsupported } from "../faults.ts";
import { withScalesApplied } from "./scales.ts";
import { GGML_TYPES } from "./types.ts";
import { type GgufValue, readString, readValues } from "./values.ts";

export const GGUF_MAGIC = "GGUF";

/** What the user of a copy in another format should know. */
export const GGUF_NAMES_NOTE =
  "In a language model, the names are llama.cpp's own, and so is the order of some rows. Other loaders expect others.";
/** What the data of each tensor is aligned to, unless a file says otherwise. */
export const DEFAULT_ALIGNMENT = 32;
/** Keys that describe the GGUF file itself, and would be untrue of a copy in another format. */
const LAYOUT_KEY = /^general\.(?:alignment|file_type|quantization_version)$/;

interface TensorRecord {
  readonly name: string;
  readonly shape: readonly number[];
  readonly typeId: number;
  readonly offset: number;
}

/** Lists one file. Throws a `Fault`. */
export function listGguf(file: Extent): Container {
  const cursor = new Cursor(file, GGUF_MAGIC.length);
  const version = cursor.u32();
  if (version % 2 ** 16 === 0) throw unsupported("it is a big-endian GGUF file");
  if (version !== 2 && version !== 3) throw unsupported(`it has version ${version} of GGUF, and we read 2 and 3`);
  const count = cursor.u64();
  const values = readValues(cursor, cursor.u64());
  const records: TensorRecord[] = [];
  const alignment = values.get("general.alignment")?.value ?? DEFAULT_ALIGNMENT;
  if (typeof alignment !== "number" || !Number.isInteger(Math.log2(alignment)) || alignment < 1) {
    throw corrupt("its alignment is not a power of two");
  }
  while (records.length < count) {
    if (records.length === LIMITS.ggufTensors) throw overLimit("tensors of a GGUF file", LIMITS.ggufTensors);
    const name = readString(cursor);
    const length = cursor.u32();
    if (length > LIMITS.axes) throw overLimit("the axes of a tensor", LIMITS.axes);
    // The file gives the innermost axis first.
    const shape = toSizes(Array.from({ length }, () => cursor.u64()).reverse());
    records.push({ name, shape, typeId: cursor.u32(), offset: toSize(cursor.u64()) });
  }

  const dataOffset = roundUp(cursor.position, alignment);
  const tensors: ContainerEntry[] = [];
  let end = 0;
  for (const record of records.sort((a, b) => a.offset - b.offset || elementCount(a.shape) - elementCount(b.shape))) {
    const { name, shape, typeId, offset } = record;
    const type = GGML_TYPES.get(typeId);
    if (offset < end || offset % alignment !== 0) throw corrupt(`the data of ${quote(name)} is not in its place`);
    if (type && (shape.at(-1) ?? 1) % type.blockValues !== 0) {
      throw corrupt(`the rows of ${quote(name)} are not whole blocks of ${type.name}`);
    }
    const byteLength = type ? elementCount(shape) / type.blockValues * type.blockBytes : 0;
    const extent = partOf(file, byteLength && dataOffset + offset, byteLength);
    end = offset + byteLength;
    tensors.push({ path: name, group: undefined, found: tensorOf(record, extent, values) });
  }
  return containerOfGguf(tensors, values);
}

/** The container of a model with these tensors and this typed metadata. */
export function containerOfGguf(tensors: ContainerEntry[], gguf: ReadonlyMap<string, GgufValue>): Container {
  const scalars = gguf.entries().filter(([key, { value }]) => !Array.isArray(value) && !LAYOUT_KEY.test(key));
  const metadata = new Map(scalars.map(([key, { value }]) => [key, String(value)]));
  return { ...emptyContainer("gguf"), tensors: withScalesApplied(tensors), gguf, metadata, notes: [GGUF_NAMES_NOTE] };
}

function tensorOf(
  { name, shape: stored, typeId }: TensorRecord,
  extent: Extent,
  values: ReadonlyMap<string, GgufValue>,
): CheckpointTensor {
  // ComfyUI's converter reshapes a tensor whose rows do not fit the blocks, and records the shape that it had.
  const original = values.get(`comfy.gguf.orig_shape.${name}`)?.value;
  const shape = original === undefined ? stored : toSizes(original as number[]);
  if (elementCount(shape) !== elementCount(stored)) {
    throw corrupt(`the recorded shape of ${quote(name)} does not fit it`);
  }
  const { name: type = `type ${typeId}`, dtype, decoder, blockValues = 1, blockBytes = 0 } = GGML_TYPES.get(typeId) ??
    {};
  if (dtype) return { extent, dtype, shape, strides: denseStrides(shape, 1), offset: 0, bigEndian: false };
  const join = ([kernel, ...numbers]: NonNullable<typeof decoder>): Resolved =>
    applied(kernel, [[rawBytesAt(extent.source, extent.byteOffset, extent.byteLength), blockBytes]], {
      shape,
      numbers,
      unitBytes: 4 * blockValues,
    });
  return {
    code: "unsupported-dtype",
    reason: `in blocks of GGUF's ${type}, which ${decoder ? "only dequantizing decodes" : "we do not decode"}`,
    packed: { type, shape, byteLength: extent.byteLength },
    decoded: decoder && { dtype: "F32", shape, join: () => join(decoder) },
  };
}

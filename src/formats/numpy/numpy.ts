// NumPy's arrays, in .npy files and in pickles.
import { alignmentOf, type Dtype, isDtype } from "../../format/dtype.ts";
import { latin1BytesOf, latin1TextOf } from "../../format/latin1.ts";
import { elementCount } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { denseStrides } from "../../tensor/strides.ts";
import { type CheckpointTensor, toSizes, unsupportedDtype, type UnsupportedTensor } from "../array.ts";
import { bytesOf, Cursor, type Extent, extentOf, partOf } from "../extent.ts";
import { corrupt } from "../faults.ts";
import { TORCH_TYPES } from "../pytorch/torch_types.ts";
import { nameOf, PickleCall, PickledBytes, type PickleValue, textOf } from "../pytorch/values.ts";
import type { Unpacker } from "../zip/unpacker.ts";

export const NPY_MAGIC = "\x93NUMPY";

const PREFIXES: Readonly<Record<string, string | undefined>> = { f: "F", i: "I", u: "U", c: "C" };
const KINDS: Readonly<Record<string, string | undefined>> = {
  O: "Python objects",
  U: "strings",
  S: "strings",
  V: "records",
  M: "dates",
  m: "durations",
};
const MAX_HEADER_BYTES = 2 ** 20;
const STEP_BYTES = 2 ** 20;
const NO_BYTES = new Uint8Array();

const latin1Lengths = new WeakMap<PickledBytes, number>();

/** The dtype of a NumPy type code such as `<f4`. */
function dtypeOf(descr: string): Dtype | UnsupportedTensor {
  const extended = /ml_dtypes\.(?:\w+\.)*(\w+)$/.exec(descr)?.[1];
  // ml_dtypes and PyTorch use the same names for the types that both have.
  if (extended) return TORCH_TYPES.get(`torch.${extended}`)?.dtype ?? unsupportedDtype(`ml_dtypes' ${extended}`);
  const [, kind = "", size] = /^[<>|=]?(.)(\d*)/.exec(descr) ?? [];
  const bits = 8 * Number(size);
  const dtype = kind === "b" && bits === 8 ? "BOOL" : `${PREFIXES[kind]}${bits}`;
  return isDtype(dtype)
    ? dtype
    : unsupportedDtype(KINDS[kind] ?? (kind === "c" ? `complex${bits}` : `the NumPy type ${quote(descr)}`));
}

/** `order` lists the axes as they lie in memory, outermost first. */
function arrayOf(
  descr: string,
  layout: { shape: number[]; order: number[] },
  data: (byteLength: number) => Extent,
): CheckpointTensor {
  const dtype = dtypeOf(descr);
  const { shape, order } = layout;
  if (typeof dtype !== "string") return dtype;
  const byteLength = elementCount(shape) * alignmentOf(dtype);
  const extent = data(byteLength);
  if (extent.byteLength !== byteLength) {
    throw corrupt(`an array needs ${byteLength} bytes but has ${extent.byteLength}`);
  }
  return { extent, dtype, shape, strides: denseStrides(shape, 1, order), offset: 0, bigEndian: descr.startsWith(">") };
}

function layoutOf(shape: number[], isFortran: boolean): { shape: number[]; order: number[] } {
  return { shape, order: shape.map((_, axis) => isFortran ? shape.length - 1 - axis : axis) };
}

/** Reads a .npy file. `pickled` is where its pickle lies, if it holds Python objects. Throws a `Fault`. */
export function readNpy(file: Extent): { array: CheckpointTensor; pickled: Extent | undefined; isRecords: boolean } {
  const cursor = new Cursor(file, NPY_MAGIC.length);
  const length = cursor.u16() % 256 === 1 ? cursor.u16() : cursor.u32();
  const header = length > MAX_HEADER_BYTES ? "" : latin1TextOf(cursor.bytes(length));
  // The header is a Python literal. A list in place of the type code describes records.
  const descr = /["']descr["']\s*:\s*(?:["']([^"']*)["']|\[)/.exec(header);
  const order = /["']fortran_order["']\s*:\s*(True|False)/.exec(header);
  const shape = /["']shape["']\s*:\s*\(([\d\s,L]*)\)/.exec(header);
  if (!descr || !order || !shape) throw corrupt("the header of its NumPy array is damaged");
  const data = partOf(file, cursor.position);
  const layout = layoutOf(toSizes(shape[1].match(/\d+/g)?.map(Number) ?? []), order[1] === "True");
  return {
    array: arrayOf(descr[1] ?? "V", layout, () => data),
    pickled: /["'][<>|=]?O\d*["']/.test(header) ? data : undefined,
    isRecords: descr[1] === undefined,
  };
}

/** The array that a pickled call would rebuild, or `undefined` if it is not one of NumPy's array constructors. */
export function pickledArray({ name, args, state }: PickleCall, unpacker: Unpacker): CheckpointTensor | undefined {
  if (!name.startsWith("numpy.")) return undefined;
  const read = (data: PickleValue | undefined) => (byteLength: number) => pickledBytes(data, unpacker, byteLength);
  if (name.endsWith("._mareconstruct")) return { code: "unsupported-checkpoint", reason: "a masked NumPy array" };
  if (name.endsWith(".numeric._frombuffer")) {
    const [data, dtype, pickledShape, order, axes] = args;
    const shape = toSizes(pickledShape);
    if (textOf(order) !== "K") return arrayOf(descrOf(dtype), layoutOf(shape, textOf(order) === "F"), read(data));
    // With the order "K", the shape is in memory order, and `axes` is the transposition that gives the array.
    const permutation = toSizes(axes);
    const inverse = shape.map((_, axis) => permutation.indexOf(axis));
    if (permutation.length !== shape.length || inverse.includes(-1)) {
      throw corrupt("an array's axes are not a permutation");
    }
    return arrayOf(descrOf(dtype), { shape: permutation.map((axis) => shape[axis]), order: inverse }, read(data));
  }
  if (!name.endsWith(".multiarray._reconstruct")) return undefined;
  if (!Array.isArray(state) || state.length < 4) throw corrupt("a NumPy array has no contents");
  const [shape, dtype, isFortran, data] = state.slice(-4);
  return arrayOf(descrOf(dtype), layoutOf(toSizes(shape), Boolean(isFortran)), read(data));
}

/** The items of `value`, if it is a NumPy array of Python objects. `isLone` is set for a zero-dimensional one. */
export function objectsIn(value: PickleValue): { items: readonly PickleValue[]; isLone: boolean } | undefined {
  if (
    !(value instanceof PickleCall) || !Array.isArray(value.state) || !value.name.endsWith(".multiarray._reconstruct")
  ) {
    return;
  }
  const [shape, dtype, , items] = value.state.slice(-4);
  const holdsObjects = dtype instanceof PickleCall && /^.?O\d*$/.test(descrOf(dtype)) && Array.isArray(items);
  return holdsObjects ? { items, isLone: Array.isArray(shape) && shape.length === 0 && items.length === 1 } : undefined;
}

function descrOf(dtype: PickleValue | undefined): string {
  if (!(dtype instanceof PickleCall)) throw corrupt("a NumPy array has no dtype");
  const order = Array.isArray(dtype.state) ? textOf(dtype.state[1]) : undefined;
  return (order?.[0] ?? "") + ((textOf(dtype.args[0]) ?? nameOf(dtype.args[0]))?.slice(0, 64) ?? "?");
}

/**
 * The content of a pickled `bytes`. Protocol 2 stores it as text with one character per byte, and passing `byteLength`
 * then avoids decoding the text just to measure it.
 */
export function pickledBytes(value: PickleValue | undefined, unpacker: Unpacker, byteLength?: number): Extent {
  if (value instanceof PickledBytes) return value.extent;
  if (value instanceof PickleCall && /^builtins\.(bytes|bytearray)$/.test(value.name) && value.args.length === 0) {
    return extentOf(NO_BYTES);
  }
  const text = value instanceof PickleCall && value.name === "_codecs.encode" ? value.args[0] : undefined;
  if (typeof text === "string") {
    return unpacker.extent(extentOf(NO_BYTES), { byteLength: text.length, unpackSync: () => latin1BytesOf(text) });
  }
  if (!(text instanceof PickledBytes)) throw corrupt("an array's data is not bytes");
  const length = byteLength ?? latin1LengthOf(text);
  if (length > text.extent.byteLength) throw corrupt(`an array needs ${length} bytes but has fewer`);
  return unpacker.extent(text.extent, {
    byteLength: length,
    unpackSync(utf8) {
      const bytes = toLatin1(utf8);
      if (bytes.length !== length) throw corrupt(`an array needs ${length} bytes but has ${bytes.length}`);
      return bytes;
    },
  });
}

function latin1LengthOf(text: PickledBytes): number {
  if (!latin1Lengths.has(text)) latin1Lengths.set(text, toLatin1(text.extent).length);
  return latin1Lengths.get(text)!;
}

/** Turns UTF-8 text into one byte per character. It works in steps, because the data may exceed the longest string. */
function toLatin1(utf8: Extent): Uint8Array {
  const bytes = new Uint8Array(utf8.byteLength);
  const decoder = new TextDecoder();
  let length = 0;
  for (let at = 0; at < utf8.byteLength; at += STEP_BYTES) {
    const text = decoder.decode(bytesOf(partOf(utf8, at, Math.min(STEP_BYTES, utf8.byteLength - at))), {
      stream: true,
    });
    latin1BytesOf(text, bytes.subarray(length));
    length += text.length;
  }
  return bytes.subarray(0, length);
}

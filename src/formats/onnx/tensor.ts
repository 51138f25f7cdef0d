// A `TensorProto`: where its values lie, as raw bytes, as a typed list, or in another file.
import type { Resolved } from "../../engine/source.ts";
import { FACTS } from "../../format/dtype.ts";
import type { Form } from "../../format/entries.ts";
import { elementCount } from "../../format/shape.ts";
import { quote } from "../../format/text.ts";
import { bytesAt, type Range } from "../../tensor/expression.ts";
import { type CheckpointTensor, toSize, unsupportedDtype } from "../array.ts";
import type { Container } from "../container.ts";
import { type Cursor, type Extent, partOf } from "../extent.ts";
import { corrupt, LIMITS, overLimit } from "../faults.ts";
import type { Unpacker } from "../zip/unpacker.ts";
import { decodeList, entryBitsOf, wrongCount } from "./lists.ts";
import { delimited, entryOf, type Field, fieldsOf, numberOf, repeatedNumbersOf, stringOf } from "./protobuf.ts";
import { ELEMENT_TYPES, type ElementType, LIST_FIELDS } from "./types.ts";

const FIELDS = { dims: 1, dataType: 2, segment: 3, name: 8, rawData: 9, externalData: 13, dataLocation: 14 } as const;
const LIST_NUMBERS: readonly number[] = Object.values(LIST_FIELDS);
/** The `data_location` of a tensor whose bytes are in another file. */
const EXTERNAL = 1;
/** A typed list is held in memory while it is decoded. Protocol Buffers allow no larger message. */
const MAX_LIST_BYTES = 2 ** 31 - 1;

/** What reading one model's tensors takes. */
export interface OnnxReading {
  readonly cursor: Cursor;
  readonly container: Container;
  readonly unpacker: Unpacker;
}

/** The fields of a tensor. */
interface TensorProto {
  readonly message: Range;
  readonly shape: number[];
  /** The entries `location`, `offset` and `length`. */
  readonly external: Map<string, string>;
  name: string;
  typeNumber: number;
  isExternal: boolean;
  isSegment: boolean;
  raw?: Field;
  /** The last field of any typed list, and how many such fields there are. */
  list?: Field;
  listFields: number;
}

/** Reads the tensor in `field`, without its values. Throws a `Fault`. */
export function readTensor(
  reading: OnnxReading,
  field: Field,
): { name: string; found: CheckpointTensor; elements: number } {
  const tensor = parseTensor(reading.cursor, field);
  const location = tensor.external.get("location") ?? "";
  if (tensor.isExternal) reading.container.dataFiles.set(location, undefined);
  return { name: tensor.name, found: foundOf(tensor, reading), elements: elementCount(tensor.shape) };
}

function parseTensor(cursor: Cursor, message: Field): TensorProto {
  const tensor: TensorProto = {
    message,
    shape: [],
    external: new Map(),
    name: "",
    typeNumber: 0,
    isExternal: false,
    isSegment: false,
    listFields: 0,
  };
  for (const field of fieldsOf(cursor, delimited(message))) {
    if (field.number === FIELDS.dims) addAxes(tensor.shape, repeatedNumbersOf(cursor, field));
    else if (field.number === FIELDS.dataType) tensor.typeNumber = numberOf(cursor, field);
    else if (field.number === FIELDS.segment) tensor.isSegment = true;
    else if (field.number === FIELDS.name) tensor.name = stringOf(cursor, field);
    else if (field.number === FIELDS.rawData) tensor.raw = delimited(field);
    else if (field.number === FIELDS.dataLocation) tensor.isExternal = numberOf(cursor, field) === EXTERNAL;
    else if (field.number === FIELDS.externalData) {
      const [key, value] = entryOf(cursor, field);
      if (["location", "offset", "length"].includes(key)) tensor.external.set(key, value);
    } else if (LIST_NUMBERS.includes(field.number)) {
      tensor.list = field;
      tensor.listFields++;
    }
  }
  return tensor;
}

function addAxes(shape: number[], lengths: Iterable<number>): void {
  for (const length of lengths) {
    if (shape.length === LIMITS.axes) throw overLimit("the axes of a tensor", LIMITS.axes);
    shape.push(toSize(length));
  }
}

function foundOf(tensor: TensorProto, reading: OnnxReading): CheckpointTensor {
  const { name, shape, typeNumber } = tensor;
  const type = ELEMENT_TYPES.get(typeNumber);
  const elements = toSize(elementCount(shape));
  if (tensor.isSegment) return { code: "unsupported-checkpoint", reason: "only one segment of a tensor" };
  if (!type?.dtype) {
    const unsupported = unsupportedDtype(`ONNX's ${type?.name ?? `type ${typeNumber}`}`);
    if (!type?.packedBits) return unsupported;
    return {
      ...unsupported,
      packed: { type: type.name, shape, byteLength: Math.ceil(elements * type.packedBits / 8) },
    };
  }
  const { dtype, list } = type;
  const byteLength = elements * FACTS[dtype].bits / 8;
  if (!Number.isInteger(byteLength)) {
    return {
      code: "unsupported-dtype",
      reason: `of ${dtype} and ends inside a byte, which safetensors does not allow`,
    };
  }
  const form = { dtype, shape, byteLength: toSize(byteLength) };
  const bytesIn = ({ source, byteOffset, byteLength }: Extent): Resolved => {
    if (byteLength !== form.byteLength) throw wrongCount(name);
    return bytesAt(source, byteOffset, form);
  };
  if (tensor.isExternal) return { dtype, shape, join: () => bytesIn(externalBytesOf(tensor, byteLength, reading)) };
  const expression = bytesIn(inlineBytesOf(tensor, { ...form, list }, reading));
  return { dtype, shape, join: () => expression };
}

function inlineBytesOf(
  { name, message, raw, list: field, listFields }: TensorProto,
  { dtype, byteLength, list }: Form & Pick<ElementType, "list">,
  { cursor, unpacker }: OnnxReading,
): Extent {
  const extentAt = ({ start, end }: Range): Extent => partOf(cursor.extent, start, end - start);
  if (raw) return extentAt(raw);
  if (!field) return extentAt({ start: 0, end: 0 });
  // Floats that are packed into one field are their own raw bytes.
  const isFloat = list === "float" || list === "double";
  if (isFloat && listFields === 1 && field.number === LIST_FIELDS[list]) return extentAt(field);
  const packed = extentAt(message);
  // An entry takes at least one byte.
  if (8 * byteLength / entryBitsOf(dtype) > packed.byteLength) throw wrongCount(name);
  if (Math.max(byteLength, packed.byteLength) > MAX_LIST_BYTES) {
    throw overLimit("the bytes of one typed list", MAX_LIST_BYTES);
  }
  return unpacker.extent(packed, {
    byteLength,
    unpackSync: (bytes) => decodeList(bytes, { name, dtype, list, byteLength }),
  });
}

/** The range that the tensor's entries give. Without a length, it has that of the tensor. */
function externalBytesOf({ name, external }: TensorProto, byteLength: number, { container }: OnnxReading): Extent {
  const location = external.get("location")!;
  const file = container.dataFiles.get(location)!;
  const sizeIn = (key: string, otherwise: number): number => {
    const text = external.get(key) ?? String(otherwise);
    if (/^\d{1,15}$/.test(text)) return Number(text);
    throw corrupt(`the ${key} of the data of ${quote(name)} is not a whole number`);
  };
  const offset = sizeIn("offset", 0);
  const length = sizeIn("length", byteLength);
  if (offset + length <= file.byteLength) return partOf(file, offset, length);
  throw corrupt(`${quote(name)} needs ${offset + length} bytes of ${quote(location)}, which has ${file.byteLength}`);
}

// ONNX models made by hand, as text with one character per byte.
import { Buffer } from "node:buffer";

export function varint(value) {
  let rest = BigInt.asUintN(64, BigInt(value));
  let text = "";
  for (; rest >= 0x80n; rest >>= 7n) text += String.fromCharCode(Number(rest & 0x7fn) | 0x80);
  return text + String.fromCharCode(Number(rest));
}

export const number = (field, value) => varint(field * 8) + varint(value);
export const bytes = (field, ...parts) => varint(field * 8 + 2) + varint(parts.join("").length) + parts.join("");
export const floats = (...values) => Buffer.from(new Float32Array(values).buffer).toString("latin1");
export const entry = (field, key, value) => bytes(field, bytes(1, key), bytes(2, String(value)));

/** The fields of a tensor, whose `data` is raw bytes unless it is given as fields. */
export const tensor = (name, type, shape, ...data) =>
  shape.map((length) => number(1, length)).join("") + number(2, type) + bytes(8, name) + data.join("");
export const raw = (data) => bytes(9, data);
export const external = (entries) =>
  Object.entries(entries).map(([key, value]) => entry(13, key, value)).join("") + number(14, 1);

export const initializer = (...description) => bytes(5, tensor(...description));
export const node = (operator, { domain = "", attributes = [] } = {}) =>
  bytes(1, bytes(2, "y"), bytes(4, operator), ...attributes.map((each) => bytes(5, each)), bytes(7, domain));
export const branch = (...graph) => bytes(6, ...graph);
export const onnx = (graph, ...more) => number(1, 8) + bytes(7, ...graph) + more.join("");

/** Each way to store values. */
export const EVERY_STORAGE = onnx([
  node("If", { attributes: [0, 1].map((i) => branch(initializer("inner", 1, [1], raw(floats(i))))) }),
  initializer("raw", 1, [2, 1], raw(floats(1, 2))),
  initializer("packed", 1, [2], bytes(4, floats(3, 4))),
  initializer("unpacked", 1, [2], `\x25${floats(5)}\x25${floats(6)}`),
  initializer("int8", 3, [3], bytes(5, varint(-128), varint(127)), number(5, -1)),
  initializer("int64", 7, [2], bytes(7, varint(-(2n ** 63n)), varint(2n ** 53n + 1n))),
  initializer("half", 10, [], number(5, 0x3c00)),
  initializer("empty", 1, [0, 3]),
  initializer("outside", 1, [2], external({ location: "data/w.bin", offset: 4, length: 8 })),
], entry(14, "author", "someone"));
export const EVERY_STORAGE_DATA = floats(0, 7, 8, 0);

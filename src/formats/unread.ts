// Formats of weights that we recognise and do not read.
import type { UnreadFormat } from "./format.ts";

/** A file is of a format if its name matches `ending`, where there is one, and its first bytes match `start`. */
const SIGNATURES: readonly (readonly [what: string, ending: RegExp | undefined, start: RegExp])[] = [
  ["an HDF5 file", undefined, /^\x89HDF/],
  ["a TensorFlow Lite model", undefined, /^[^]{4}TFL3/],
  ["an ONNX Runtime model", undefined, /^[^]{4}ORTM/],
  ["an ExecuTorch program", undefined, /^[^]{4}ET\d\d/],
  ["a model in a format of ggml's from before GGUF", undefined, /^(?:lmgg|fmgg|tjgg)/],
  ["a Flax checkpoint in MessagePack", /\.msgpack$/i, /^[\x80-\x8f\xde\xdf]/],
  ["a TensorFlow graph", /\.pb$/i, /^/],
  ["the data of a TensorFlow checkpoint", /\.data-\d+-of-\d+$/, /^/],
  ["a Core ML model", /\.mlmodel$/i, /^/],
  ["a Keras archive", /\.keras$/i, /^PK/],
  ["a NeMo archive", /\.nemo$/i, /^/],
  ["an OpenVINO model", /openvino[^/\\]*\.bin$/i, /^/],
  // deno-lint-ignore no-control-regex
  ["a compressed joblib file", /\.(?:joblib|pkl|pickle|z)$/i, /^(?:x[\x01\x5e\x9c\xda]|ZF0x|\x04"M\x18)/],
];

/**
 * Their entries for the table of formats. Some are zip archives or share an extension with a checkpoint, so they must
 * come before the formats that we read.
 */
export const UNREAD_FORMATS: readonly UnreadFormat[] = [
  ...SIGNATURES.map(([name, ending, start]): UnreadFormat => ({
    kind: "unread",
    name,
    sniff: (head, path) => (ending?.test(path) ?? true) && start.test(head),
  })),
  {
    kind: "unread",
    name: "the external data of an ONNX model",
    advice: "Name its .onnx file",
    isData: true,
    sniff: (_, path) => /\.onnx[._]data(?:_\d+)?$/i.test(path),
  },
];

/**
 * A tar archive: PyTorch's format before 0.2, or a packed model. Its signature is at byte 257, where another format
 * could have the same bytes by chance, so it is tried last.
 */
export const TAR: UnreadFormat = {
  kind: "unread",
  name: "a tar archive",
  advice: "Unpack it, or save it again with PyTorch 0.2 or later",
  sniff: (head) => head.startsWith("ustar", 257),
};

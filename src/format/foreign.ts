// Formats of weights that we recognise and do not read.

/** Each has a name's ending, a start with one character per byte, or both, which must then both match. */
const FORMATS: readonly (readonly [what: string, ending: RegExp | undefined, start: RegExp])[] = [
  ["an HDF5 file", undefined, /^\x89HDF/],
  ["a TensorFlow Lite model", undefined, /^[^]{4}TFL3/],
  ["an ONNX Runtime model", undefined, /^[^]{4}ORTM/],
  ["an ExecuTorch program", undefined, /^[^]{4}ET\d\d/],
  ["a model in a format of ggml's from before GGUF", undefined, /^(?:lmgg|fmgg|tjgg)/],
  // deno-lint-ignore no-control-regex
  ["an ONNX model", /\.onnx$/i, /^\x08/],
  ["the external data of an ONNX model", /\.onnx[._]data(?:_\d+)?$/i, /^/],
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

/** What a file is, if it is in such a format. `head` has one character per byte. */
export function foreignFormatOf(path: string, head: string): string | undefined {
  return FORMATS.find(([, ending, start]) => (ending?.test(path) ?? true) && start.test(head))?.[0];
}

import { ONNX_START } from "../../format/wrong_file.ts";
import type { FileFormat } from "../format.ts";
import { listOnnx } from "./model.ts";

/** The tag of any field that a model may start with. */
// deno-lint-ignore no-control-regex
const POSSIBLE_START = /^[\x08\x12\x1a\x22\x28\x32\x3a\x42]/;

/** A graph of operators, whose initializers are its weights. */
export const ONNX: FileFormat = {
  kind: "file",
  name: "an ONNX model",
  extensions: [".onnx"],
  usualNames: ["model.onnx"],
  usualFolders: ["onnx"],
  tier: "onnx",
  hasOwnNames: true,
  hasDataFiles: true,
  sniff: (head, path) => (/\.onnx$/i.test(path) ? POSSIBLE_START : ONNX_START).test(head),
  list: listOnnx,
  loaderNeed: ({ needsCode }) =>
    needsCode ? { need: "code", detail: needsCode } : { need: "tensor-data", detail: "ONNX with built-in operators" },
};

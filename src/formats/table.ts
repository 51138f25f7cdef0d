// Every format that can be opened, or at least named.
import { DCP } from "./distributed/dcp.ts";
import { DCP_SAFETENSORS } from "./distributed/dcp_safetensors.ts";
import { DTENSOR } from "./distributed/dtensor.ts";
import { ZERO } from "./distributed/zero.ts";
import type { ModelFormat } from "./format.ts";
import { GGUF } from "./gguf/format.ts";
import { NPY } from "./numpy/format.ts";
import { ONNX } from "./onnx/format.ts";
import { ARCHIVE } from "./pytorch/archive.ts";
import { PICKLE } from "./pytorch/plain_pickle.ts";
import { PIPELINE, SAFETENSORS } from "./safetensors/format.ts";
import { TAR, UNREAD_FORMATS } from "./unread.ts";

/** The kinds of input that are read. `dcp`, `dcp-safetensors`, `dtensor` and `zero` are distributed checkpoints. */
export type Format =
  | "safetensors"
  | "pytorch"
  | "pytorch-legacy"
  | "torchscript"
  | "pickle"
  | "npy"
  | "npz"
  | "gguf"
  | "onnx"
  | "dcp"
  | "dcp-safetensors"
  | "dtensor"
  | "zero";

/** A file is in the first format that knows its start. In a folder that has several, an earlier one is preferred. */
export const FORMATS: readonly ModelFormat[] = [
  SAFETENSORS,
  PIPELINE,
  ...UNREAD_FORMATS,
  ARCHIVE,
  PICKLE,
  NPY,
  GGUF,
  ONNX,
  TAR,
  DCP,
  DCP_SAFETENSORS,
  ZERO,
  DTENSOR,
];

/** The same for a job that is meant for checkpoints: in a folder, those come before safetensors. */
export const CHECKPOINTS_FIRST: readonly ModelFormat[] = [...UNREAD_FORMATS, ARCHIVE, PICKLE, NPY, ...FORMATS];

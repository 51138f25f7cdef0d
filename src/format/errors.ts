import { quote } from "./text.ts";

/**
 * What went wrong, in a form that programs can rely on.
 *
 * - `not-safetensors`: it is something else, and the message says what.
 * - `truncated`, `trailing-bytes`: the file is shorter or longer than its header says.
 * - `header-too-large`: over 100,000,000 bytes.
 * - `invalid-header`: not UTF-8, not JSON, a field missing or wrong, a number of 2^53 or more.
 * - `duplicate-name`, `invalid-metadata`, `unsupported-dtype`: the message names the key.
 * - `invalid-layout`: a gap, an overlap, or a shape that disagrees with its range.
 * - `invalid-index`, `missing-shard`, `ambiguous-folder`: a sharded model or a folder is not one whole model.
 * - `tensor-not-found`, `metadata-not-found`: no such name; the first suggests near ones.
 * - `dtype-mismatch`: `get(name, dtype)` found another dtype.
 * - `tensor-too-large`, `out-of-memory`: no buffer of that size can be had, or the GPU is too small.
 * - `out-of-range`, `scaled-weight`: a cast, or a job on a quantized weight, would be wrong.
 * - `unsupported-job`: the result would not be what was meant, or would not load.
 * - `tensor-changed`: an array changed while it was being saved.
 * - `non-finite`: `validate` or `quantize` found a NaN or an infinity.
 * - `corrupt-checkpoint`, `unsupported-checkpoint`: a file of another format is damaged, or is past what we read.
 * - `file-not-found`, `file-changed`, `output-exists`: a file is absent, has changed since it was opened, or is in
 *   the way.
 * - `schema-mismatch`, `invalid-schema`: a model does not fit a schema, or a file is not one.
 * - `integrity`: a signature, checksum or hash is absent or wrong.
 * - `access-denied`, `network-error`: a server refuses, keeps failing, or breaks the rules of HTTP.
 * - `cuda-unavailable`, `cuda-error`, `load-mismatch`: there is no GPU, its driver has failed, or `load --check` has.
 * - `wasm-unavailable`: a page forbids WebAssembly.
 * - `io-error`: any other failure of the system, or a denied Deno permission, as the `cause`.
 */
export type ErrorCode =
  | "not-safetensors"
  | "truncated"
  | "trailing-bytes"
  | "header-too-large"
  | "invalid-header"
  | "duplicate-name"
  | "invalid-metadata"
  | "unsupported-dtype"
  | "invalid-layout"
  | "invalid-index"
  | "missing-shard"
  | "ambiguous-folder"
  | "tensor-not-found"
  | "metadata-not-found"
  | "tensor-changed"
  | "tensor-too-large"
  | "out-of-memory"
  | "dtype-mismatch"
  | "out-of-range"
  | "corrupt-checkpoint"
  | "unsupported-checkpoint"
  | "non-finite"
  | "scaled-weight"
  | "unsupported-job"
  | "file-not-found"
  | "file-changed"
  | "output-exists"
  | "io-error"
  | "access-denied"
  | "network-error"
  | "integrity"
  | "schema-mismatch"
  | "invalid-schema"
  | "wasm-unavailable"
  | "cuda-unavailable"
  | "cuda-error"
  | "load-mismatch";

/** A bad file or a failed operation. Mistakes by the caller are `TypeError` or `RangeError` instead. */
export class TensorfileError extends Error {
  /** Always `"TensorfileError"`. */
  override readonly name = "TensorfileError";
  /** Stable across releases, unlike the message. */
  readonly code: ErrorCode;

  /** The file, folder or URL that it is about, if it is about one. A URL has no query and no password. */
  readonly path: string | undefined;
  /** The name of the tensor that it is about, if it is about one. */
  readonly tensor: string | undefined;

  /** Makes an error whose message gives the failed action, then the state, then what to do. */
  constructor(code: ErrorCode, message: string, options: { cause?: unknown; path?: string; tensor?: string } = {}) {
    super(message, options);
    this.code = code;
    this.path = options.path;
    this.tensor = options.tensor;
  }
}

/** A mistake by the caller. The class tells it from a `TypeError` that the engine throws for a bug of ours. */
export class UsageError extends TypeError {}

/** The same for a value that is out of bounds. */
export class UsageRangeError extends RangeError {}

/** A fault found by code that does not know which file it is looking at. */
export class Fault extends Error {
  readonly code: ErrorCode;
  readonly tensor: string | undefined;

  constructor(code: ErrorCode, detail: string, tensor?: string) {
    super(detail);
    this.code = code;
    this.tensor = tensor;
  }
}

/** What an action was done to: a path, or something that has a name for messages and may have a path. */
export type Subject = string | { readonly label: string; readonly path?: string };

/** Turns a `Fault` into the public error of a failed action, such as `open`. Other errors pass through. */
export function explain(action: string, error: Fault, subject?: Subject): TensorfileError;
export function explain(action: string, error: unknown, subject?: Subject): unknown;
export function explain(action: string, error: unknown, subject?: Subject): unknown {
  if (!(error instanceof Fault)) return error;
  const { label, path } = typeof subject === "string" ? { label: quote(subject), path: subject } : subject ?? {};
  const message = `Cannot ${label === undefined ? action : `${action} ${label}`}: ${error.message}`;
  return new TensorfileError(error.code, message, { path, tensor: error.tensor });
}

/** Runs `work`, and puts the name of the tensor that it is about in the message of a failure. */
export function aboutTensor<T>(name: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    if (error instanceof Error) error.message = `Tensor ${quote(name)}: ${error.message}`;
    throw error;
  }
}

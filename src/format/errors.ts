/** What went wrong, in a form that programs can rely on. */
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
  | "cuda-unavailable"
  | "cuda-error"
  | "load-mismatch";

/** A bad file or a failed operation. Mistakes by the caller are `TypeError` or `RangeError` instead. */
export class TensorfileError extends Error {
  /** Always `"TensorfileError"`. */
  override readonly name = "TensorfileError";
  /** Stable across releases, unlike the message. */
  readonly code: ErrorCode;

  /** Makes an error whose message gives the failed action, then the state, then what to do. */
  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** A mistake by the caller. The class tells it from a `TypeError` that the engine throws for a bug of ours. */
export class UsageError extends TypeError {}

/** The same for a value that is out of bounds. */
export class UsageRangeError extends RangeError {}

/** A fault found by code that does not know which file it is looking at. */
export class Fault extends Error {
  readonly code: ErrorCode;

  constructor(code: ErrorCode, detail: string) {
    super(detail);
    this.code = code;
  }
}

/** Turns a `Fault` into the public error of a failed action, such as `open "a.safetensors"`. Others pass through. */
export function explain(action: string, error: unknown): unknown {
  return error instanceof Fault ? new TensorfileError(error.code, `Cannot ${action}: ${error.message}`) : error;
}

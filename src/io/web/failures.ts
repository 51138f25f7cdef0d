// What a failed request means, and whether to try it again.
import { nodeProcess } from "../../../ffi/runtime.ts";
import { type ErrorCode, TensorfileError } from "../../format/errors.ts";
import { escapeText, quote, redactUrls } from "../../format/text.ts";

const FIRST_DELAY_MS = 200;
const MAX_DELAY_MS = 10_000;
/** The Hub's limits are counted in windows of five minutes. */
const MAX_RETRY_AFTER_MS = 330_000;

/** Why a read is taking long. `path` is the file's URL, without its query. */
export type Wait =
  /** A request has failed for `reason`, and is made again after `delayMs`. */
  | { readonly kind: "retry"; readonly path: string; readonly reason: string; readonly delayMs: number }
  /** The server turns out to ignore `Range`, so each job will read this file from its start. */
  | { readonly kind: "no-ranges"; readonly path: string }
  /** On such a server: of the `totalBytes` before those that are wanted, `doneBytes` have been passed over. */
  | { readonly kind: "skip"; readonly path: string; readonly doneBytes: number; readonly totalBytes: number };

/** Lets a program show that to its user. */
export interface Waiting {
  /** Told why no bytes are arriving, while the model is opened and in its jobs. */
  readonly onWait?: (wait: Wait) => void;
}

/** A failure that may not happen again, so that the request is worth repeating. */
export class TransientError extends Error {
  readonly retryAfterMs: number;

  constructor(what: string, retryAfterMs = 0) {
    super(what);
    this.retryAfterMs = retryAfterMs;
  }
}

/** The failure of a server that has stopped answering. */
export function silence(stallMs: number): TransientError {
  return new TransientError(`the server was silent for ${stallMs / 1000} seconds`);
}

/** A request that is of no use to repeat. It has no cause, since a runtime's error quotes the URL with its query. */
export class RemoteError extends TensorfileError {
  /** Whether it is only this file that is missing, and not its whole repository. */
  readonly isAbsent: boolean;

  constructor(
    code: ErrorCode,
    { name, detail, isAbsent = false }: { name: string; detail: string; isAbsent?: boolean },
  ) {
    super(code, `Cannot read ${quote(name)}: ${detail}`, { path: name });
    this.isAbsent = isAbsent;
  }
}

/** The error for an answer that HTTP does not allow. */
export function badAnswer(name: string, what: string): RemoteError {
  return new RemoteError("network-error", { name, detail: `${what}. Check the server, and any proxy before it.` });
}

/** The error for what the Hub's cache lacks, when the network must not be used. */
export function notCached(name: string): RemoteError {
  return new RemoteError("file-not-found", {
    name,
    detail: "it is not in the cache, and HF_HUB_OFFLINE is set.",
    isAbsent: true,
  });
}

/** How long a server asks us to wait: by `Retry-After`, or by a used-up limit such as `RateLimit: "resolvers";r=0;t=55`. */
function waitOf(headers: Headers): number {
  const after = headers.get("retry-after") ?? "";
  const limits = (headers.get("ratelimit") ?? "").split(",").filter((limit) => /;\s*r=0\s*(;|$)/.test(limit));
  return Math.max(
    (/^\d+(\.\d+)?$/.test(after) ? 1000 * +after : Date.parse(after) - Date.now()) || 0,
    ...limits.map((limit) => 1000 * Number(/;\s*t=(\d+)/.exec(limit)?.[1] ?? 0)),
  );
}

/** What a status other than success means. Nothing of the body is shown: S3 repeats the signature in it. */
export function failureOf({ status, headers }: Response, about: { name: string; hub?: { hasToken: boolean } }): Error {
  if (status === 408 || status === 429 || (status >= 500 && status !== 501)) {
    return new TransientError(`the server answered ${status}`, waitOf(headers));
  }
  const { name, hub } = about;
  const reason = headers.get("x-error-code");
  const fail = (code: ErrorCode, advice: string, isAbsent = false): Error =>
    new RemoteError(code, { name, detail: `the server answered ${status}. ${advice}`, isAbsent });
  const logIn = nodeProcess() ? "set HF_TOKEN or run `hf auth login`" : "download it while you are logged in";
  const token = hub?.hasToken ? "check that your token may read it" : logIn;
  if (reason === "GatedRepo") return fail("access-denied", `It is gated: accept its terms on its page, and ${token}.`);
  if (reason === "RevisionNotFound") return fail("file-not-found", "There is no such revision. Check what follows @.");
  if (hub && (status === 401 || status === 403 || reason === "RepoNotFound")) {
    return fail(status === 404 ? "file-not-found" : "access-denied", `Check its name. If it is private, ${token}.`);
  }
  if (status === 401) {
    return fail(
      "access-denied",
      "It needs credentials, such as a presigned URL. To send them, use the option headers.",
    );
  }
  if (status === 403) {
    return fail("access-denied", "Check the credentials. A presigned URL expires, and is good for one object only.");
  }
  if (status === 404 || status === 410) {
    return fail("file-not-found", "There is no such file. Check the address.", true);
  }
  return fail("network-error", "Check the address.");
}

/** What `fetch` or a body threw, as a failure that may pass. */
export function asTransient(error: unknown, name: string): unknown {
  if (error instanceof TransientError || error instanceof TensorfileError) return error;
  const { message = String(error), cause } = error as { message?: string; cause?: { message?: string } };
  const text = escapeText(redactUrls(cause?.message ? `${message}: ${cause.message}` : message));
  if ((error as Error)?.name === "NotCapable") return new RemoteError("io-error", { name, detail: text });
  return new TransientError(`the connection failed (${text})`);
}

/** Waits before the next try, or throws if there is to be none. `failures` counts those since the last progress. */
export async function backOff(
  error: unknown,
  { failures, retries, name, signal, onWait }: Waiting & {
    failures: number;
    retries: number;
    name: string;
    signal?: AbortSignal;
  },
): Promise<void> {
  signal?.throwIfAborted();
  if (!(error instanceof TransientError)) throw error;
  const { message, retryAfterMs } = error;
  if (retryAfterMs > MAX_RETRY_AFTER_MS || failures > retries) {
    const wait = retryAfterMs > 0 ? `It asks to wait ${Math.ceil(retryAfterMs / 1000)} seconds.` : "Try again later.";
    throw new RemoteError("network-error", { name, detail: `${message} on try ${failures}. ${wait}` });
  }
  // Random jitter keeps the machines of a cluster from all retrying at once.
  const delay = Math.min(MAX_DELAY_MS, FIRST_DELAY_MS * 2 ** (failures - 1)) * (0.5 + Math.random() / 2);
  const delayMs = Math.max(0, retryAfterMs) + delay;
  onWait?.({ kind: "retry", path: name, reason: message, delayMs });
  signal?.throwIfAborted();
  const { promise, resolve } = Promise.withResolvers<unknown>();
  const timer = setTimeout(resolve, delayMs);
  signal?.addEventListener("abort", resolve);
  await promise;
  clearTimeout(timer);
  signal?.removeEventListener("abort", resolve);
  signal?.throwIfAborted();
}

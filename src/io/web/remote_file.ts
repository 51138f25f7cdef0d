import { nodeProcess } from "../../../ffi/runtime.ts";
import { type ByteSource, changedSinceOpening, type FetchPolicy } from "../../engine/source.ts";
import { MAX_GAP_BYTES } from "../../tensor/gather.ts";
import { streamCached } from "../hub/cache.ts";
import type { Client } from "./client.ts";
import { cannotWait, type Distant } from "./distant.ts";
import { badAnswer, failureOf, notCached, RemoteError } from "./failures.ts";
import type { Site } from "./site.ts";
import { type RangeRequester, type Reply, Transfer } from "./transfer.ts";

/** Neighbouring chunks can share some bytes: a row of scales, a group of F4 values, or a gap that is read through. */
const LOOK_BEHIND_BYTES = 2 ** 18;
/** A job may read a file in several places at once, such as its weights and their scales. */
const MAX_PASSES = 4;

/** S3 keeps `aws-chunked` from the upload, or an empty value in its place, although the bytes are plain. */
const NO_CODING = /^\s*(?:identity|aws-chunked)?\s*$/i;

/** One sequential download of a file whose server ignores `Range`. */
interface Pass {
  readonly transfer: Transfer;
  last: { readonly byteOffset: number; readonly bytes: Uint8Array };
}

/** A file on a web server, as it was when it first answered. */
export class RemoteFile implements ByteSource, Distant, RangeRequester {
  readonly name: string;
  readonly client: Client;
  byteLength = Infinity;
  /** Those of the last answer that had some of its bytes. */
  headers: Headers | undefined;
  fetching: FetchPolicy = { maxGapBytes: MAX_GAP_BYTES, asyncOnly: true };
  readonly readIntoSync = cannotWait;
  readonly #site: Site;
  readonly #path: string;
  /** Where redirects last led. Asking there saves a round trip, until the address expires. */
  #target: URL | undefined;
  /** On the Hub: the search for that address, which all requests wait for. It gives none if the Hub serves the file. */
  #locating: Promise<URL | undefined> | undefined;
  /** What tells this version of the file from another. */
  #validators: (string | null)[] | undefined;
  /** Its path in the Hub's cache, if it is read from there. */
  #cached: string | undefined;
  #opening: Transfer | undefined;
  /** The bytes that came with the header. */
  #known = { byteOffset: 0, bytes: new Uint8Array() };
  readonly #passes = new WeakMap<AbortSignal, { readonly all: Pass[]; queue: Promise<void> }>();

  /** Nothing is asked yet. `signal` stops `start`. */
  constructor(site: Site, path: string, signal?: AbortSignal) {
    this.name = site.nameOf(path);
    this.client = site.client;
    this.#site = site;
    this.#path = path;
    this.#opening = new Transfer(this, signal);
  }

  async start(byteLength: number): Promise<Uint8Array> {
    if (this.#known.bytes.length >= byteLength) return this.#known.bytes;
    const known = this.#known.bytes;
    const bytes = new Uint8Array(Math.min(byteLength, this.byteLength));
    bytes.set(known);
    const length = known.length + await this.#opening!.read(bytes.subarray(known.length), known.length);
    if (length < bytes.length) this.byteLength = length;
    this.#known.bytes = bytes.subarray(0, length);
    return this.#known.bytes;
  }

  /** Ends the reading of the start, and keeps what came after `dataOffset`. */
  finishOpening(dataOffset = Infinity): void {
    this.#opening?.close();
    this.#opening = undefined;
    this.#known = {
      byteOffset: dataOffset,
      bytes: this.#known.bytes.slice(Math.min(dataOffset, this.#known.bytes.length)),
    };
  }

  async readInto(target: Uint8Array, byteOffset: number, signal?: AbortSignal): Promise<void> {
    const reused = copyKnown(this.#known, target, byteOffset);
    const rest = target.subarray(reused);
    if (rest.length === 0) return;
    if (this.fetching.sequential && signal) return await this.#readInPass(rest, byteOffset + reused, signal);
    const transfer = new Transfer(this, signal);
    try {
      await transfer.read(rest, byteOffset + reused);
    } finally {
      transfer.close();
    }
  }

  /** Takes the Hub's answer to `Client.locate`, so that it is not asked again. */
  locatedAt(url: URL): void {
    this.#locating = Promise.resolve(url.origin === this.#site.urlOf(this.#path).origin ? undefined : url);
  }

  async request(start: number, end: number, signal: AbortSignal): Promise<Reply> {
    const { hub, isApi } = this.#site;
    if (hub && !isApi && !this.#validators) {
      // The Hub's first answer names the commit, and only then is it known whether the cache has this file.
      if (!hub.isOffline && hub.commit() === undefined) await this.#locate(signal);
      this.#cached ??= hub.cached(this.#path);
      if (this.#cached) return this.#cachedReply(start, end);
      if (hub.isOffline) throw notCached(this.name);
    }
    // An address that has expired is looked up again on the Hub. The last resort is to follow the redirect with the range.
    for (let refusals = 0;; refusals++) {
      const locating = refusals < 2 ? this.#locate(signal) : undefined;
      const home = this.#site.urlOf(this.#path);
      const target = await locating ?? (refusals === 0 ? this.#target : undefined);
      const { response, url } = await this.client.get(target ?? home, {
        range: `bytes=${start}-${end - 1}`,
        signal,
        name: this.name,
      });
      try {
        signal.throwIfAborted();
        this.#target = response.ok && url.origin !== home.origin ? url : undefined;
        const hasExpired = target !== undefined && !response.ok && response.status < 429;
        if (hasExpired && this.#locating === locating) this.#locating = undefined;
        if (!hasExpired) return this.#replyOf(response, start, end);
      } catch (error) {
        response.body?.cancel().catch(() => {});
        throw error;
      }
      response.body?.cancel().catch(() => {});
    }
  }

  /**
   * The Hub signs its CDN's address for the `Range` that it was asked for. Asked for none, it gives one that serves
   * all.
   */
  #locate(signal: AbortSignal): Promise<URL | undefined> | undefined {
    const { name } = this;
    const { hub } = this.#site;
    const home = this.#site.urlOf(this.#path);
    // A browser follows the redirect by itself, for each request.
    if (!hub || this.#site.isApi || !nodeProcess()) return undefined;
    this.#locating ??= this.client.locate(home, { signal, name }).then(({ response, url }) => {
      if (url.origin !== home.origin) return url;
      // Any other answer is left to the request that follows, since a mirror may not know HEAD.
      const { status } = response;
      if (status === 429 || (status === 404 && !this.#validators)) {
        throw failureOf(response, { name, hub });
      }
    }).catch((error) => {
      this.#locating = undefined;
      throw error;
    });
    return this.#locating;
  }

  #cachedReply(start: number, end: number): Reply {
    const { stream, byteLength } = streamCached(this.#cached!, start, end);
    if (this.byteLength !== Infinity && this.byteLength !== byteLength) throw this.#changed();
    this.byteLength = byteLength;
    return { stream, start, end: Math.min(end, byteLength) };
  }

  #replyOf(response: Response, start: number, end: number): Reply {
    const { status, headers, body: stream } = response;
    const { name } = this;
    const range = headers.get("content-range");
    if (this.#validators && [404, 410, 412, 416].includes(status)) throw this.#changed();
    if (status === 416 && start === 0) {
      this.byteLength = 0;
      return { stream: null, start, end: 0 };
    }
    if (status !== 200 && status !== 206) throw failureOf(response, { name, hub: this.#site.hub });
    this.headers = headers;
    const isFetched = response.url !== "";
    const isEncoded = (headers.get("content-encoding") ?? "").split(",").some((coding) => !NO_CODING.test(coding));
    const length = isEncoded || !headers.has("content-length") ? undefined : Number(headers.get("content-length"));
    if (status === 200) {
      if (length !== undefined && !Number.isSafeInteger(length)) {
        throw badAnswer(name, "its Content-Length is no number");
      }
      this.#pin(headers, length);
      if ((start > 0 || end < this.byteLength) && !this.fetching.sequential) {
        this.fetching = { ...this.fetching, sequential: true };
        if (!this.#site.isApi) this.client.onWait?.({ kind: "no-ranges", path: name });
      }
      return { stream, isFetched, start: 0, end: length };
    }

    if (range === null) {
      throw badAnswer(name, "the answer has no Content-Range, which a browser needs in Access-Control-Expose-Headers");
    }
    const [first, last, total] = /^bytes (\d{1,15})-(\d{1,15})\/(\d{1,15}|\*)$/i.exec(range)?.slice(1).map(Number) ??
      [];
    const isSound = first === start && last >= first && last < end && !(last >= total) && !isEncoded;
    if (!isSound || (length ?? last + 1 - first) !== last + 1 - first) {
      throw badAnswer(name, `the server was asked for bytes ${start}-${end - 1}, and answered with other ones`);
    }
    // Without a total, an answer that ends early shows where the file ends.
    this.#pin(headers, total || (this.byteLength === Infinity && last + 1 < end ? last + 1 : undefined));
    return { stream, isFetched, start, end: last + 1 };
  }

  /** Notes the version of the file at the first answer, and holds every later one to it. */
  #pin(headers: Headers, byteLength: number | undefined): void {
    // A proxy may weaken a tag, and servers behind one name may have different times for the same bytes.
    const now = [headers.get("etag")?.replace(/^W\//, "") ?? null, headers.get("last-modified")];
    this.#validators ??= now;
    const known = this.#validators;
    // Every answer must repeat the ETag, or the date if there was no ETag. One that lacks it could be of another version.
    const best = known.findIndex((value) => value !== null);
    const isSame = best < 0 ? now.every((value) => value === null) : known[best] === now[best];
    if (this.byteLength === Infinity) this.byteLength = byteLength ?? Infinity;
    if (!isSame || (byteLength ?? this.byteLength) !== this.byteLength) throw this.#changed();
    known[0] ??= now[0];
  }

  #changed(): RemoteError {
    return new RemoteError("file-changed", { name: this.name, detail: changedSinceOpening().message });
  }

  #readInPass(target: Uint8Array, byteOffset: number, signal: AbortSignal): Promise<void> {
    const passes = this.#passes.get(signal) ?? { all: [], queue: Promise.resolve() };
    if (!this.#passes.has(signal)) {
      const closeAll = (): void => passes.all.forEach(({ transfer }) => transfer.close());
      signal.addEventListener("abort", () => passes.queue.then(closeAll, closeAll));
      this.#passes.set(signal, passes);
    }
    passes.queue = passes.queue.then(async () => {
      const { all } = passes;
      const isBehind = ({ last }: Pass): boolean => last.byteOffset <= byteOffset;
      const pass = all.sort((a, b) => b.last.byteOffset - a.last.byteOffset).find(isBehind) ??
        this.#startPass(all, signal);
      const reused = copyKnown(pass.last, target, byteOffset);
      if (reused === target.length) return;
      await pass.transfer.read(target.subarray(reused), byteOffset + reused);
      const bytes = target.slice(-LOOK_BEHIND_BYTES);
      pass.last = { byteOffset: byteOffset + target.length - bytes.length, bytes };
    });
    return passes.queue;
  }

  /** Adds a pass from the first byte. `all` are in descending order, so the one that gives way has come the least far. */
  #startPass(all: Pass[], signal: AbortSignal): Pass {
    const pass = { transfer: new Transfer(this, signal), last: this.#known };
    pass.transfer.reach = this.byteLength;
    if (all.length === MAX_PASSES) all.pop()!.transfer.close();
    all.push(pass);
    return pass;
  }
}

/** Fills the start of `target` from bytes that are at hand, and returns how far that went. */
function copyKnown(known: Pass["last"], target: Uint8Array, byteOffset: number): number {
  const skip = byteOffset - known.byteOffset;
  const bytes = known.bytes.subarray(skip, skip + target.length);
  if (skip < 0) return 0;
  target.set(bytes);
  return bytes.length;
}

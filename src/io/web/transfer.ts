import { explain } from "../../format/errors.ts";
import { wrongSize } from "../../format/layout_check.ts";
import { Body } from "./body.ts";
import type { Client } from "./client.ts";
import { asTransient, backOff, badAnswer, silence, TransientError } from "./failures.ts";

/** A checked answer: the range of the file that its body holds. `end` is absent if the server did not say. */
export interface Reply {
  readonly stream: ReadableStream<Uint8Array> | null;
  /** Whether the runtime has made the stream, and not a caller's `fetch`. */
  readonly isFetched?: boolean;
  readonly start: number;
  readonly end: number | undefined;
}

/** The file that a transfer reads. */
export interface RangeRequester {
  readonly name: string;
  readonly client: Client;
  /** Infinite while it is not known. */
  readonly byteLength: number;
  /** Asks for a range. The reply may start before it, and may end early. */
  request(start: number, end: number, signal: AbortSignal): Promise<Reply>;
}

interface Connection {
  readonly body: Body;
  readonly end: number | undefined;
  position: number;
}

/** Reads a file forward. After a failure that may pass, it goes on from the byte where it stopped. */
export class Transfer {
  /** How far to ask for in one request, if that is beyond the current read. */
  reach = 0;
  readonly #file: RangeRequester;
  readonly #signal: AbortSignal | undefined;
  #connection: Connection | undefined;
  /** Ends the current connection, or the attempt to make one. */
  #hangUp: AbortController | undefined;
  #heardAt = 0;
  #position = 0;

  constructor(file: RangeRequester, signal: AbortSignal | undefined) {
    this.#file = file;
    this.#signal = signal;
  }

  /** Fills `target` from `byteOffset`. Returns how much it has filled, which is less only at the end of the file. */
  async read(target: Uint8Array, byteOffset: number): Promise<number> {
    const { name, client: { retries, stallMs, onWait } } = this.#file;
    const signal = this.#signal;
    if (byteOffset < (this.#connection?.position ?? 0)) this.close();
    this.#position = byteOffset;
    for (let failures = 1;; failures++) {
      signal?.throwIfAborted();
      const before = this.#position;
      const stopWatching = this.#watch(stallMs);
      try {
        await this.#fill(target, byteOffset);
        return this.#position - byteOffset;
      } catch (error) {
        const hangUp = this.#hangUp?.signal;
        const failure = asTransient(hangUp?.aborted ? hangUp.reason : error, name);
        stopWatching();
        this.close();
        if (this.#position > before) failures = 1;
        await backOff(failure, { failures, retries, name, signal, onWait });
      } finally {
        stopWatching();
      }
    }
  }

  /** Drops the connection, if there is one. */
  close(): void {
    this.#connection?.body.cancel();
    this.#hangUp?.abort();
    this.#connection = undefined;
    this.#hangUp = undefined;
  }

  /** Hangs up if the job is aborted, or if the server stays silent. */
  #watch(stallMs: number): () => void {
    const interrupt = (reason: unknown): void => {
      this.#hangUp?.abort(reason);
      this.#connection?.body.cancel();
    };
    const check = (): void => {
      const left = this.#heardAt + stallMs - performance.now();
      if (left > 0) timer = setTimeout(check, left);
      else interrupt(silence(stallMs));
    };
    let timer = setTimeout(check, stallMs);
    this.#heardAt = performance.now();
    this.#signal?.addEventListener("abort", interrupt);
    return () => {
      clearTimeout(timer);
      this.#signal?.removeEventListener("abort", interrupt);
    };
  }

  async #fill(target: Uint8Array, byteOffset: number): Promise<void> {
    const file = this.#file;
    const wantedEnd = byteOffset + target.length;
    while (this.#position < Math.min(wantedEnd, file.byteLength)) {
      this.#connection ??= await this.#connect(Math.max(wantedEnd, this.reach));
      const connection = this.#connection;
      const end = connection.end ?? file.byteLength;
      const skipping = connection.position < this.#position;
      const most = Math.min(skipping ? this.#position : wantedEnd, end) - connection.position;
      const bytes = most > 0 ? await connection.body.next(most) : new Uint8Array();
      this.#hangUp!.signal.throwIfAborted();
      this.#heardAt = performance.now();
      if (!bytes && end === Infinity) return;
      if (!bytes) {
        throw connection.end === undefined ? this.#wrongSize(0) : new TransientError("the connection was dropped");
      }
      if (skipping) {
        const doneBytes = connection.position + bytes.length;
        file.client.onWait?.({ kind: "skip", path: file.name, doneBytes, totalBytes: this.#position });
      } else {
        target.set(bytes, this.#position - byteOffset);
        this.#position += bytes.length;
      }
      connection.position += bytes.length;
      if (connection.position === end) await this.#finish(connection);
    }
  }

  async #connect(end: number): Promise<Connection> {
    this.#hangUp = new AbortController();
    const { signal } = this.#hangUp;
    const file = this.#file;
    // A caller's `fetch` may ignore the signal.
    const interrupted = new Promise<never>((_, reject) =>
      signal.addEventListener("abort", () => reject(signal.reason))
    );
    const request = file.request(this.#position, Math.min(end, file.byteLength), signal);
    const reply = await Promise.race([request, interrupted]);
    return { body: new Body(reply.stream ?? new Blob().stream(), reply), end: reply.end, position: reply.start };
  }

  /** Sees that a body ends where it should, which also leaves its connection fit for the next request. */
  async #finish(connection: Connection): Promise<void> {
    if (connection.end === undefined) {
      const extra = await connection.body.drain();
      if (extra > 0) throw this.#wrongSize(extra);
    } else if (await connection.body.next(1)) {
      throw badAnswer(this.#file.name, "the server sent more bytes than it said");
    }
    this.#hangUp!.signal.throwIfAborted();
    this.#connection = undefined;
    this.#hangUp = undefined;
  }

  #wrongSize(extra: number): unknown {
    const { name, byteLength } = this.#file;
    return explain("read", wrongSize(byteLength, this.#connection!.position + extra), name);
  }
}

import { nodeProcess } from "../../../ffi/runtime.ts";
import { UsageError, UsageRangeError } from "../../format/errors.ts";
import { badAnswer, RemoteError, TransientError, type Waiting } from "./failures.ts";

/** How to reach a server. */
export interface ClientOptions {
  /** Sent only to the host of the URL, and never along a redirect to another. */
  readonly headers?: Headers | Readonly<Record<string, string>> | readonly (readonly [string, string])[];
  /** Used instead of the global one: for a proxy, or to sign each request. */
  readonly fetch?: (url: string, init: RequestInit) => Promise<Response>;
  /** How often a request is repeated while it makes no progress: 6 by default. */
  readonly retries?: number;
  /** How long a server may stay silent before a request is repeated: 30 seconds by default. */
  readonly stallMs?: number;
}

/** A final answer, and where it came from. */
export interface FinalResponse {
  readonly response: Response;
  readonly url: URL;
  /** The headers of the redirects that led to it, and then its own. */
  readonly trail: readonly Headers[];
}

/** What every request has. */
export interface RequestContext {
  readonly signal: AbortSignal;
  /** What messages call the file. */
  readonly name: string;
}

const MAX_REDIRECTS = 10;
const NO_CORS = "the server answers, but does not let this page read the answer (CORS). Check the address. " +
  "If it is right, download the file, or have the server send Access-Control-Allow-Origin.";

/** Makes requests, and keeps credentials to the one origin that they are for. */
export class Client {
  readonly retries: number;
  readonly stallMs: number;
  readonly onWait: Waiting["onWait"];
  /** Sees the headers of each answer from that origin, redirects included. */
  onHomeAnswer: ((headers: Headers) => void) | undefined;
  readonly #fetch: NonNullable<ClientOptions["fetch"]>;
  readonly #home: string;
  readonly #headers: Headers;
  /** In a browser: the URLs whose answers the page has been let read. */
  readonly #readable = new Set<string>();

  /** `authorization` is used unless the caller's headers have one. */
  constructor({ origin, authorization }: { origin: string; authorization?: string }, options: ClientOptions & Waiting) {
    const { retries = 6, stallMs = 30_000, fetch: given } = options;
    if (!(retries >= 0 && stallMs > 0)) {
      throw new UsageRangeError("retries must not be negative, and stallMs must be above 0.");
    }
    this.retries = retries;
    this.onWait = options.onWait;
    this.stallMs = Math.min(stallMs, 2 ** 31 - 1);
    this.#fetch = (url, init) => (given ?? fetch)(url, init);
    this.#home = origin;
    try {
      this.#headers = new Headers(options.headers as Record<string, string> | undefined);
      if (authorization && !this.#headers.has("authorization")) this.#headers.set("authorization", authorization);
    } catch {
      // The runtime's message would quote the value.
      throw new UsageError("A header or the token holds a character that HTTP does not allow.");
    }
  }

  /** Whether requests to the home origin carry credentials. */
  get isAuthorized(): boolean {
    return this.#headers.has("authorization");
  }

  /** Gets `url`, following redirects. */
  get(url: URL, request: RequestContext & { readonly range?: string }): Promise<FinalResponse> {
    return this.#follow(url, request, "GET");
  }

  /** Asks the home origin where `url` is, with no `Range`. If it redirects elsewhere, that address is not asked. */
  locate(url: URL, request: RequestContext): Promise<FinalResponse> {
    return this.#follow(url, request, "HEAD");
  }

  async #follow(
    url: URL,
    { range, signal, name }: RequestContext & { readonly range?: string },
    method: "GET" | "HEAD",
  ): Promise<FinalResponse> {
    const trail: Headers[] = [];
    for (let hops = 0; hops <= MAX_REDIRECTS; hops++) {
      const isHome = url.origin === this.#home;
      const headers = new Headers(isHome ? this.#headers : {});
      if (range) headers.set("range", range);
      if (nodeProcess()) headers.set("accept-encoding", "identity");
      // Chromium's cache starts concurrent requests for one file again, and so downloads many ranges twice.
      const response = await (nodeProcess()
        ? this.#fetch(url.href, { method, headers, signal, redirect: "manual" })
        : this.#fetchInBrowser(url.href, { method, headers, signal, cache: "no-store" }, name));
      trail.push(response.headers);
      if (isHome) {
        this.onHomeAnswer?.(response.headers);
      }
      const location = [301, 302, 303, 307, 308].includes(response.status) && response.headers.get("location");
      if (!location) {
        return { response, url, trail };
      }
      response.body?.cancel().catch(() => {});
      const next = URL.parse(location, url.href);
      // `fetch` would read a file: URL from this machine's disk.
      if (!next || !/^https?:$/.test(next.protocol)) {
        throw badAnswer(name, "the server redirects to no web address");
      }
      url = next;
      if (method === "HEAD" && url.origin !== this.#home) {
        return { response, url, trail };
      }
    }
    throw badAnswer(name, `the server redirects more than ${MAX_REDIRECTS} times`);
  }

  /**
   * A browser hides redirects from us, and drops Authorization by itself when the origin changes. It also reports a
   * server that forbids this page like one that is down. A request whose answer is not read tells the two apart.
   */
  async #fetchInBrowser(url: string, init: RequestInit, name: string): Promise<Response> {
    const attempt = (init: RequestInit): Promise<Response | TypeError> =>
      this.#fetch(url, init).catch((error) => error instanceof TypeError ? error : Promise.reject(error));
    let answer = await attempt(init);
    if (answer instanceof TypeError) {
      const probe = { method: "HEAD", mode: "no-cors", cache: "no-store", signal: init.signal } as const;
      if (this.#readable.has(url) || await attempt(probe) instanceof TypeError) {
        throw new TransientError("the server cannot be reached, or the browser does not let this page ask it");
      }
      // The first failure may have been a passing one.
      answer = await attempt(init);
    }
    if (answer instanceof TypeError) throw new RemoteError("network-error", { name, detail: NO_CORS });
    this.#readable.add(url);
    return answer;
  }
}

import { HOST, nodeProcess } from "../../ffi/runtime.ts";
import { WORKER_SOURCE } from "../generated/worker.ts";
import type { Request } from "./order.ts";
import type { Outcome } from "./task.ts";

/** A thread's answer to a request, or `null` if the task failed there. */
export type TaskReply = { readonly outcome: Outcome } | null;

interface Port {
  postMessage(message: Request | Int32Array): void;
  terminate(): unknown;
}

/** The source travels in a module, so that it works from a URL and in the executable alike. */
let sourceUrl: string | undefined;

function startWorker(onMessage: (reply: TaskReply) => void, onFailure: () => void): Port {
  if (HOST === "other") {
    const { Worker } = nodeProcess()!.getBuiltinModule("node:worker_threads");
    return new Worker(WORKER_SOURCE, { eval: true, execArgv: [] }).on("message", onMessage).on("error", onFailure);
  }
  // Deno's `node:worker_threads` starts three times slower than a web worker.
  sourceUrl ??= URL.createObjectURL(new Blob([WORKER_SOURCE], { type: "text/javascript" }));
  const worker = new Worker(sourceUrl, { type: "module" });
  worker.onmessage = ({ data }) => onMessage(data);
  worker.onerror = (event) => {
    event.preventDefault();
    onFailure();
  };
  return worker;
}

/** One worker of the pool. It says once that it is ready, and then answers each request in turn. */
export class Thread {
  /** It gets no request before it is ready, so one that never starts holds nothing up. */
  state: "starting" | "ready" | "ended" = "starting";
  readonly #waiting: ((reply: TaskReply) => void)[] = [];
  /** The worker counts the messages that it has sent here. */
  readonly #sent = new Int32Array(new SharedArrayBuffer(4));
  #received = 0;
  #port: Port | undefined;

  /** `onChange` is called when it becomes ready, answers or fails. */
  constructor(onChange: () => void) {
    const onMessage = (reply: TaskReply): void => {
      this.#received++;
      if (this.state === "starting") this.state = "ready";
      else this.#waiting.shift()?.(reply);
      onChange();
    };
    try {
      this.#port = startWorker(onMessage, () => (this.end(), onChange()));
      this.#port.postMessage(this.#sent);
    } catch {
      // A limit on threads or descriptors has been reached, or a permission is lacking.
      this.end();
    }
  }

  /** The number of requests that it has not answered. */
  get backlog(): number {
    return this.#waiting.length;
  }

  /** Whether a message from it is waiting for the event loop. Deno takes up to 30 turns to deliver one. */
  get hasUnread(): boolean {
    return this.state !== "ended" && Atomics.load(this.#sent, 0) > this.#received;
  }

  ask(request: Request, onReply: (reply: TaskReply) => void): void {
    this.#port!.postMessage(request);
    this.#waiting.push(onReply);
  }

  end(): void {
    this.state = "ended";
    this.#port?.terminate();
    for (const onReply of this.#waiting.splice(0)) onReply(null);
  }
}

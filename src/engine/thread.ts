import { setAsideForWorker } from "../../ffi/address_space.ts";
import { HOST, nodeProcess } from "../../ffi/runtime.ts";
import { hasRoomForThreads } from "../../ffi/threads.ts";
import { WORKER_SOURCE } from "../generated/worker.ts";
import { workspace } from "../tensor/workspace.ts";
import type { Outcome } from "./task.ts";
import type { WorkerRequest } from "./work_item.ts";

/** A thread's answer to a request, or `null` if the task failed there. */
export type TaskReply = { readonly outcome: Outcome } | null;

/** The first message to a worker. Each later one is a request. */
export interface WorkerSetup {
  /** Threads that share the compiled kernels also share the work of optimizing them. */
  readonly kernels: WebAssembly.Module;
  /** Counts the requests that have been claimed. Whichever thread raises it past a request does that request. */
  readonly claims: Int32Array;
  /** Counts the messages that the worker has sent. */
  readonly messages: Int32Array;
}

/** A request that a worker holds. */
export interface PendingRequest {
  onReply(reply: TaskReply): void;
  /** Called instead if it is taken back. Without this, it never is. */
  readonly onRecall?: () => void;
}

interface WorkerPort {
  postMessage(message: WorkerRequest | WorkerSetup | string): void;
  terminate(): unknown;
}

/** Runs the source that it is sent. As a module, Deno would first parse that for imports, which takes 6 ms. */
const LOADER = "data:text/javascript,onmessage=({data})=>{onmessage=null;Function(data)()}";

let sourceUrl: string | undefined;

/** A runtime can be told not to make code from strings. */
function mayEvaluate(): boolean {
  try {
    return Function("return true")();
  } catch {
    return false;
  }
}

function urlOfSource(): string {
  sourceUrl ??= URL.createObjectURL(new Blob([WORKER_SOURCE], { type: "text/javascript" }));
  return sourceUrl;
}

/** The worker's code is a string and not a file, so that it also starts from a package on the web and in the executable. */
function startWorker(onMessage: (reply: TaskReply) => void, onFailure: () => void): WorkerPort {
  if (HOST === "other") {
    const { Worker } = nodeProcess()!.getBuiltinModule("node:worker_threads");
    return new Worker(WORKER_SOURCE, { eval: true, execArgv: [] }).on("message", onMessage).on("error", onFailure);
  }
  // Deno's `node:worker_threads` starts three times slower than a web worker.
  const url = mayEvaluate() ? LOADER : urlOfSource();
  const worker = new Worker(url, { type: "module" });
  worker.onmessage = ({ data }) => onMessage(data);
  worker.onerror = (event) => {
    event.preventDefault();
    onFailure();
  };
  if (url === LOADER) worker.postMessage(WORKER_SOURCE);
  return worker;
}

/** One worker of the pool. It says once that it is ready, and then answers in turn each request that it can claim. */
export class Thread {
  state: "starting" | "ready" | "ended" = "starting";
  /** The requests that it has not answered, by their serial numbers, which count from 0. */
  readonly #pending = new Map<number, PendingRequest>();
  readonly #claims = new Int32Array(new SharedArrayBuffer(4));
  readonly #messages = new Int32Array(new SharedArrayBuffer(4));
  readonly #releaseAddresses: () => void;
  #asked = 0;
  #received = 0;
  #port: WorkerPort | undefined;

  /**
   * Starts the worker `number` of those that are `planned`, unless a limit on threads or on addresses leaves it no room.
   * `onChange` is called when it is ready, answers or fails.
   */
  static start(onChange: () => void, { number, planned }: { number: number; planned: number }): Thread | undefined {
    // One probe for all of them usually settles it.
    if (!hasRoomForThreads(planned) && !hasRoomForThreads(number)) return undefined;
    let module: WebAssembly.Module;
    try {
      // The calling thread's own memory comes first.
      module = workspace().module;
    } catch {
      // A task that needs the kernels reports this, and a hash does without them.
      return undefined;
    }
    const releaseAddresses = setAsideForWorker();
    return releaseAddresses && new Thread(module, { onChange, releaseAddresses });
  }

  private constructor(
    kernels: WebAssembly.Module,
    { onChange, releaseAddresses }: Record<"onChange" | "releaseAddresses", () => void>,
  ) {
    this.#releaseAddresses = releaseAddresses;
    const onMessage = (reply: TaskReply): void => {
      this.#received++;
      releaseAddresses();
      if (this.state === "starting") this.state = "ready";
      else this.#take(this.#pending.keys().next().value!)?.onReply(reply);
      onChange();
    };
    try {
      this.#port = startWorker(onMessage, () => {
        this.end();
        onChange();
      });
      this.#port.postMessage({ kernels, claims: this.#claims, messages: this.#messages });
    } catch {
      // A limit on threads, memory or descriptors has been reached, or a permission is lacking.
      this.end();
    }
  }

  /** The number of requests that it has not answered. */
  get backlog(): number {
    return this.#pending.size;
  }

  /** Decides which thread gets the next request. A starting thread counts recalled ones too, so that it gets only a few. */
  get load(): number {
    if (this.state === "ended") return Infinity;
    return this.state === "ready" ? this.backlog : this.#asked;
  }

  /** Whether a message from it is waiting for the event loop. Deno takes up to 30 turns to deliver one. */
  get hasUnread(): boolean {
    return this.state !== "ended" && Atomics.load(this.#messages, 0) > this.#received;
  }

  /** Whether it holds a request that it is not about to start, and that another thread could do. */
  get hasSurplus(): boolean {
    return (this.state === "starting" || this.backlog > 1) &&
      this.#pending.get(Atomics.load(this.#claims, 0))?.onRecall !== undefined;
  }

  ask(request: WorkerRequest, pending: PendingRequest): void {
    this.#port!.postMessage(request);
    this.#pending.set(this.#asked++, pending);
  }

  /** Takes back its next request, unless it claims that first. */
  recall(): void {
    const next = Atomics.load(this.#claims, 0);
    if (this.#pending.get(next)?.onRecall && Atomics.compareExchange(this.#claims, 0, next, next + 1) === next) {
      this.#take(next)!.onRecall!();
    }
  }

  end(): void {
    this.state = "ended";
    // Node goes on starting a worker that is terminated, and settles this promise when that is over.
    Promise.resolve(this.#port?.terminate()).then(this.#releaseAddresses, this.#releaseAddresses);
    for (const number of this.#pending.keys()) this.#take(number)!.onReply(null);
  }

  #take(number: number): PendingRequest | undefined {
    const pending = this.#pending.get(number);
    this.#pending.delete(number);
    return pending;
  }
}

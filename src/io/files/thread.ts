const sourceUrls = new Map<string, string>();

/**
 * A web worker for one job, which says once that it is ready, and then answers each message in turn. It ends with the job,
 * because Deno cannot `unref` a web worker, and its `node:worker_threads` starts three times slower.
 */
export class Thread<Request, Answer> {
  ready = false;
  readonly #worker: Worker;
  readonly #waiting: ((answer: Answer | undefined) => void)[] = [];
  #failed = false;

  /** The source travels in a module, so that it works from a URL and in the executable alike. */
  constructor(source: string) {
    if (!sourceUrls.has(source)) {
      sourceUrls.set(source, URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
    }
    this.#worker = new Worker(sourceUrls.get(source)!, { type: "module" });
    this.#worker.onmessage = ({ data }) => {
      if (this.ready) this.#waiting.shift()!(data);
      this.ready = true;
    };
    // Workers catch their own errors, so this is one that could not start.
    this.#worker.onerror = (event) => {
      event.preventDefault();
      [this.ready, this.#failed] = [false, true];
      for (const settle of this.#waiting.splice(0)) settle(undefined);
    };
  }

  /** The number of messages that it has not answered. */
  get backlog(): number {
    return this.#waiting.length;
  }

  /** Gives `undefined` if the thread has failed. */
  ask(request: Request, transfer: ArrayBuffer[] = []): Promise<Answer | undefined> {
    if (this.#failed) return Promise.resolve(undefined);
    this.#worker.postMessage(request, transfer);
    return new Promise((settle) => this.#waiting.push(settle));
  }

  terminate(): void {
    this.#worker.terminate();
  }
}

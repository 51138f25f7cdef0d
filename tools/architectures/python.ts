// A client of serve.py, the Python process that builds and loads models.
import { type ChildProcessByStdio, spawn } from "node:child_process";
import { join } from "node:path";
import process from "node:process";
import { createInterface } from "node:readline";
import type { Readable, Writable } from "node:stream";

type Child = ChildProcessByStdio<Writable, Readable, null>;

/** Without these, glibc gives the memory of each model back, and page faults take a third of the time. */
const KEEP_MEMORY = { MALLOC_MMAP_THRESHOLD_: String(2 ** 25), MALLOC_TRIM_THRESHOLD_: String(2 ** 30) };

/** An exception in Python, or the end of its process. */
export class PythonError extends Error {}

/** Starts with the first call, and again after a crash. */
export class Python implements Disposable {
  readonly #program: string;
  #running: { child: Child; lines: AsyncIterator<string> } | undefined;

  constructor(program: string) {
    this.#program = program;
  }

  async call<T>(name: string, ...args: unknown[]): Promise<T> {
    this.#running ??= this.#start();
    this.#running.child.stdin.write(`${JSON.stringify([name, ...args])}\n`);
    const line = await this.#running.lines.next();
    if (line.done) {
      this.#running = undefined;
      throw new Error(`Python has ended in ${name}(${args.filter((arg) => typeof arg === "string")}).`);
    }
    const { value, error } = JSON.parse(line.value);
    if (error !== undefined) throw new PythonError(error);
    return value;
  }

  /** The message of a call that fails, or `undefined` if it succeeds. */
  async faultOf(name: string, ...args: unknown[]): Promise<string | undefined> {
    try {
      await this.call(name, ...args);
    } catch (error) {
      if (error instanceof PythonError) return error.message;
      throw error;
    }
  }

  #start(): { child: Child; lines: AsyncIterator<string> } {
    const child = spawn(this.#program, [join(import.meta.dirname!, "serve.py")], {
      stdio: ["pipe", "pipe", "ignore"],
      env: { ...process.env, ...KEEP_MEMORY },
    });
    return { child, lines: createInterface({ input: child.stdout })[Symbol.asyncIterator]() };
  }

  [Symbol.dispose](): void {
    this.#running?.child.stdin.end();
    this.#running = undefined;
  }
}

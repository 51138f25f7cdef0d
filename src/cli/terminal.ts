import process from "node:process";
import type { JobOptions } from "../engine/job_options.ts";
import { size } from "../format/text.ts";
import { IS_WINDOWS } from "../io/files/paths.ts";

/** Windows sends SIGBREAK for Ctrl-Break, and SIGHUP when the console is closed. */
const SIGNALS = { SIGHUP: 1, SIGINT: 2, SIGTERM: 15, ...IS_WINDOWS && { SIGBREAK: 21 } };
const REDRAW_MS = 100;

/** The progress line and the signals of a long job. */
export class Terminal {
  /** The exit status, once a signal has stopped the job. */
  interrupted: number | undefined;
  #job: JobOptions | undefined;
  #drawn = false;

  /** From now on a signal aborts the job, so that it removes its temporary files. A second one kills at once. */
  job(): JobOptions {
    if (this.#job) return this.#job;
    const controller = new AbortController();
    for (const [name, number] of Object.entries(SIGNALS)) {
      process.on(name, () => {
        if (this.interrupted) process.exit(this.interrupted);
        this.interrupted = 128 + number;
        controller.abort();
      });
    }
    let drawnAt = performance.now();
    const onProgress: JobOptions["onProgress"] = ({ doneBytes, totalBytes }) => {
      if (performance.now() - drawnAt < REDRAW_MS || !process.stderr.isTTY) return;
      drawnAt = performance.now();
      this.#drawn = true;
      process.stderr.write(
        `\r${Math.floor(100 * doneBytes / totalBytes)}%  ${size(doneBytes)} of ${size(totalBytes)}\x1b[K`,
      );
    };
    this.#job = { signal: controller.signal, onProgress };
    return this.#job;
  }

  /** Wipes the progress line. */
  clear(): void {
    if (this.#drawn) process.stderr.write("\r\x1b[K");
  }
}

import { formatSize, type Progress, type Wait, withoutOptionAdvice } from "../../src/browser.ts";
import { button, element } from "./dom.ts";

/** What the page is doing: opening a model, or measuring a tensor. It does one thing at a time. */
export class Activity {
  static current: Activity | undefined;

  readonly #stop = new AbortController();
  readonly #place: HTMLElement;
  readonly #label: string;
  readonly #line = element("span", "");
  readonly #bar = element("progress", "");
  #countdown: ReturnType<typeof setInterval> | undefined;

  /** Stops the one before it, and shows in `place` that this one is under way. */
  constructor(place: HTMLElement, label: string) {
    Activity.current?.stop();
    Activity.current = this;
    this.#place = place;
    this.#label = label;
    this.#say(`${label}…`);
    this.#bar.ariaLabel = "Progress";
  }

  get signal(): AbortSignal {
    return this.#stop.signal;
  }

  stop(): void {
    this.#stop.abort();
    clearInterval(this.#countdown);
  }

  /** Shows the nodes that `work` gives. If it fails or is cancelled, shows that, followed by those of `otherwise`. */
  async run(work: () => Promise<Node[]>, otherwise: (error?: unknown) => Node[]): Promise<void> {
    const finish = (nodes: Node[]): void => {
      if (this.signal.aborted) return;
      this.stop();
      this.#place.replaceChildren(...nodes);
    };
    const cancel = button("Cancel", () => finish([element("p", "", "Cancelled."), ...otherwise()]));
    this.#place.replaceChildren(element("div", "activity", this.#line, this.#bar, cancel));
    finish(await work().catch((error) => [element("p", "failed", withoutOptionAdvice(error)), ...otherwise(error)]));
  }

  showProgress({ doneBytes, totalBytes }: Progress, label = this.#label): void {
    this.#say(`${label}: ${formatSize(doneBytes)} of ${formatSize(totalBytes)}`);
    this.#bar.value = doneBytes / totalBytes;
  }

  showWait(wait: Wait): void {
    if (this.signal.aborted) return;
    if (wait.kind !== "retry") {
      const label = "This server ignores ranges, so the file is read from its start";
      return wait.kind === "skip" ? this.showProgress(wait, label) : this.#say(`${label}…`);
    }
    const end = performance.now() + wait.delayMs;
    const tick = (): void => {
      const seconds = Math.ceil((end - performance.now()) / 1000);
      this.#line.textContent = `Waiting, because ${wait.reason}. Trying again${
        seconds > 0 ? ` in ${seconds} s.` : "…"
      }`;
    };
    clearInterval(this.#countdown);
    this.#countdown = setInterval(tick, 1000);
    tick();
  }

  #say(text: string): void {
    clearInterval(this.#countdown);
    this.#line.textContent = text;
  }
}

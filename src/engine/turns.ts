// The calling thread does its share of every job, and must leave the event loop room to turn.

/** The longest that it works without a pause, beyond the task that it is on. */
const TURN_MS = 4;

let pausedAt: number | undefined;
let pausing: Promise<void> | undefined;

/** Lets timers, messages and I/O run. All callers wait for the same pause. */
export function pause(): Promise<void> {
  pausing ??= new Promise<void>((resolve) => {
    if ("setImmediate" in globalThis) return void setImmediate(resolve);
    // Browsers delay timers, by up to a second in a hidden tab.
    const { port1, port2 } = new MessageChannel();
    port1.addEventListener("message", () => resolve(port1.close()));
    port1.start();
    port2.postMessage(0);
  }).then(() => {
    pausedAt = performance.now();
    pausing = undefined;
  });
  return pausing;
}

/** Pauses if the last pause was a while ago. */
export function pauseIfDue(): Promise<void> | undefined {
  const now = performance.now();
  pausedAt ??= now;
  return now - pausedAt < TURN_MS ? undefined : pause();
}

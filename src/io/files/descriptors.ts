import { closeSync } from "node:fs";

/** Few enough for `ulimit -n 256`, since finalizers never run in a synchronous loop and cannot be relied on. */
const MAX_IDLE = 48;

/** An open descriptor of some file. */
export interface Descriptor {
  readonly fd: number;
  /** Whether it bypasses the page cache. */
  readonly direct: boolean;
  /** All open descriptors of its file, itself among them. */
  readonly siblings: Set<Descriptor>;
  /** How many reads are using it. It is never closed under them. */
  users: number;
}

/** Least recently used first. */
const idle = new Set<Descriptor>();

/** Marks `descriptor` as in use. */
export function acquire(descriptor: Descriptor): Descriptor {
  descriptor.users++;
  idle.delete(descriptor);
  return descriptor;
}

/** Ends one use. The last user closes the descriptor, or leaves it in the cache if `keep` is set. */
export function release(descriptor: Descriptor, keep: boolean): void {
  if (--descriptor.users > 0) return;
  if (!keep) return close(descriptor);
  idle.add(descriptor);
  if (idle.size > MAX_IDLE) close(idle.values().next().value!);
}

function close(descriptor: Descriptor): void {
  idle.delete(descriptor);
  descriptor.siblings.delete(descriptor);
  closeSync(descriptor.fd);
}

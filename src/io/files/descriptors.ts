import { type BigIntStats, closeSync, fstatSync, openSync } from "node:fs";
import { closeWithThread, LEAVES_DESCRIPTORS } from "../../../ffi/descriptor.ts";

/** Few enough for `ulimit -n 256`, since finalizers never run in a synchronous loop and cannot be relied on. */
const MAX_IDLE = 48;

/** An open descriptor of some file. */
export interface Descriptor {
  readonly fd: number;
  /** Whether it bypasses the page cache. */
  readonly direct: boolean;
  /** All open descriptors of its file, itself among them. */
  readonly siblings: Descriptor[];
  /** How many reads are using it. It is never closed under them. */
  users: number;
}

/** Least recently used first. */
const idle = new Set<Descriptor>();

/**
 * Some runtimes leave a Worker's descriptors open when it ends. There, a descriptor is `untied` until `closeWithThread` has
 * been called for it, and must from then on be closed by its function in `closers`.
 */
const untied = new Set<Descriptor>();
const closers = new Map<Descriptor, () => void>();
let tying: Promise<void> | undefined;

/** Adds a new descriptor, which is in use, to those of its file. */
export function adopt(fd: number, direct: boolean, siblings: Descriptor[]): Descriptor {
  const descriptor = { fd, direct, siblings, users: 1 };
  siblings.push(descriptor);
  if (LEAVES_DESCRIPTORS) tieSoon(descriptor);
  return descriptor;
}

/** Has the untied descriptors closed when this Worker ends. It loads libc, so `open` leaves it for later. */
export function tieToThread(): void {
  for (const descriptor of untied) {
    const closer = closeWithThread(descriptor.fd);
    if (!closer) return;
    closers.set(descriptor, closer);
    untied.delete(descriptor);
  }
}

function tieSoon(descriptor: Descriptor): void {
  untied.add(descriptor);
  tying ??= Promise.resolve().then(() => {
    tying = undefined;
    tieToThread();
    // Without libc they cannot be tied, so they are closed as soon as they are idle.
    untied.forEach(closeIfIdle);
  });
}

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
  if (untied.has(descriptor)) tieSoon(descriptor);
  if (idle.size > MAX_IDLE) close(idle.values().next().value!);
}

/** Closes a descriptor unless it is in use. */
export function closeIfIdle(descriptor: Descriptor): void {
  if (descriptor.users === 0) close(descriptor);
}

/**
 * Closes the idle descriptors of a file, if it has any. The result must be called at once, with a path that leads to the
 * same file, to open them again.
 */
export function suspend({ dev, ino }: BigIntStats): ((path: string) => void) | undefined {
  const own = [...idle].filter(({ fd }) => {
    const stats = fstatSync(fd, { bigint: true });
    return stats.ino === ino && stats.dev === dev;
  });
  own.forEach(close);
  return own.length === 0 ? undefined : (path) => {
    try {
      for (const { siblings } of own) release(adopt(openSync(path, "r"), false, siblings), true);
    } catch {
      // They stay closed, like any that have been idle for too long.
    }
  };
}

function close(descriptor: Descriptor): void {
  idle.delete(descriptor);
  descriptor.siblings.splice(descriptor.siblings.indexOf(descriptor), 1);
  untied.delete(descriptor);
  const closer = closers.get(descriptor);
  closers.delete(descriptor);
  if (closer) closer();
  else closeSync(descriptor.fd);
}

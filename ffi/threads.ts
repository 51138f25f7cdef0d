// Under a limit on threads, such as `ulimit -u` or a container's, Deno and Bun abort or hang when they cannot start one
// of their own. Such a limit also counts other processes' threads, so it is probed by starting idle threads.
import { addressOf, linuxCall, native } from "./libc.ts";
import { readSystemFile } from "./runtime.ts";

/** What the runtimes may still start for their I/O, their compilers and their garbage collectors. */
const RUNTIME_THREADS = 12;
/** A worker brings a helper thread along. */
const THREADS_PER_WORKER = 2;
/** Room for `sem_t` and the name of `sem_wait`, after which come the threads' handles. */
const NAME_AT = 64;
const HANDLES_AT = 128;

/** Trying takes 3 ms, and is left out under limits that are higher than this. */
const AMPLE_LIMIT = 2 ** 13;
const RLIMIT_NPROC = 6;
const CGROUP_LIMIT = "/sys/fs/cgroup/pids.max";

let knownRoom: number | undefined;
let knownLimit = Infinity;

/** Whether the runtime's own threads could start, and so many `workers` too. Without libc, that is assumed. */
export function hasRoomForThreads(workers = 0): boolean {
  const count = RUNTIME_THREADS + THREADS_PER_WORKER * workers;
  knownRoom ??= isLimited() ? 0 : Infinity;
  if (count > knownRoom && count <= knownLimit) {
    knownRoom = startable(count);
    if (knownRoom < count) knownLimit = knownRoom;
  }
  return count <= knownRoom;
}

function isLimited(): boolean {
  const libc = native();
  const limits = new BigUint64Array(new ArrayBuffer(16));
  if (!libc || linuxCall(libc, "getrlimit")?.(RLIMIT_NPROC, addressOf(libc, limits)) !== 0) return false;
  return Math.min(Number(limits[0]), Number(readSystemFile(CGROUP_LIMIT)) || Infinity) <= AMPLE_LIMIT;
}

function startable(count: number): number {
  const libc = native();
  const names = ["dlsym", "sem_init", "sem_post", "pthread_create", "pthread_join"] as const;
  const calls = libc ? names.flatMap((name) => linuxCall(libc, name) ?? []) : [];
  if (calls.length < names.length) return Infinity;
  const [dlsym, semInit, semPost, create, join] = calls;
  const memory = new Uint8Array(new ArrayBuffer(HANDLES_AT + 8 * count));
  const semaphore = addressOf(libc!, memory);
  memory.set(Array.from("sem_wait", (letter) => letter.charCodeAt(0)), NAME_AT);
  const wait = Number(dlsym(0, semaphore + NAME_AT));
  if (wait === 0 || semInit(semaphore, 0, 0) !== 0) return Infinity;
  let started = 0;
  while (started < count && create(semaphore + HANDLES_AT + 8 * started, 0, wait, semaphore) === 0) started++;
  for (let i = 0; i < started; i++) semPost(semaphore);
  for (const handle of new BigUint64Array(memory.buffer, HANDLES_AT, started)) join(Number(handle), 0);
  return started;
}

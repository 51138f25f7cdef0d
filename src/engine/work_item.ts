// A task as the pool holds it, and its two ways to be done: here, or as a request to another thread.
import { canCopyFrom, canLend, canReplace, lend, type Loan } from "../../ffi/loan.ts";
import { type Bytes, type Expression, forEachLeaf, isPlain, mapInputs, rewrite } from "../tensor/expression.ts";
import { type BackingFile, backingFileOf, guarded } from "../tensor/mappings.ts";
import { detached, type Input, type Read } from "../tensor/read.ts";
import { giveBackBuffer, isSpare, MIN_SPARE_BYTES, takeBuffer } from "./buffers.ts";
import type { Staged } from "./fetcher.ts";
import { mappedReader, planStaging, readRanges } from "./ranges.ts";
import {
  type ByteSource,
  descriptorInput,
  type Handle,
  inputOf,
  type Resolved,
  type Share,
  type Source,
} from "./source.ts";
import { needsOf, type Outcome, runTask, type Task, type TaskKind } from "./task.ts";
import { pauseIfDue } from "./turns.ts";

/** Where a `fill` task writes. */
export interface FillTarget {
  readonly bytes: Uint8Array;
  /** Whether nothing but this task has written to it, or will. Its pages may then be replaced. */
  readonly isBlank?: boolean;
}

/** A task with what it needs. */
export interface WorkItem<K extends TaskKind = TaskKind> {
  readonly task: Task<Source, K>;
  readonly target?: FillTarget;
  /** What has been fetched of the sources that cannot be read at once. */
  readonly staged?: ReadonlyMap<Source, Staged>;
}

/** A work item as plain data. Its sources are indices into `handles`. */
export interface WorkerRequest {
  /**
   * The operations of its task, each after its inputs. Structured cloning is recursive, and would overflow the stack on a
   * deep expression. It clones an object only once, so with these first it never goes deep.
   */
  readonly operations: readonly Expression[];
  readonly task: Task<number>;
  readonly handles: readonly Handle[];
  /** Lent memory, or a view of a `SharedArrayBuffer`. */
  readonly target?: Loan | Uint8Array;
}

/** A request that is being worked on. */
export interface Dispatch {
  readonly request: WorkerRequest;
  /** Called once, when the thread is done with it. */
  finish(succeeded: boolean): Promise<void>;
}

/** Bounds the descriptors, or the copies of memory, that one request holds. */
const MAX_SOURCES = 16;
/** The same for the files of one tensor, such as a base with its adapters. Smaller chunks would not need fewer of those. */
const MAX_FILES_OF_TENSOR = 64;

/** Whether a request for `task` would hold few enough descriptors and copies. */
function hasFewSources(sources: readonly Source[], { kind, pieces }: Task): boolean {
  if (sources.length <= MAX_SOURCES) return true;
  const files = sources.filter((source) => !(source instanceof Uint8Array)).length;
  const isOfOneTensor = (): boolean => pieces.some((piece) => byteSourcesOf({ pieces: [piece] }).size === files);
  if (files > MAX_FILES_OF_TENSOR || (files > MAX_SOURCES && !isOfOneTensor())) return false;
  if (sources.length - files <= MAX_SOURCES) return true;
  // Memory that a thread can read where it lies does not count, if there is more to do than to copy it.
  return (kind !== "fill" || !pieces.every(({ expression }) => isPlain(expression))) && canCopyFrom();
}

/** The sources that a task reads. Without `memory`, those that lie there are left out, since there may be thousands. */
export function sourcesOf({ pieces }: Pick<Task, "pieces">, { memory = true } = {}): Set<Source> {
  const sources = new Set<Source>();
  const add = ({ source }: Bytes<Source>): unknown =>
    (memory || !(source instanceof Uint8Array)) && sources.add(source);
  for (const { expression } of pieces) forEachLeaf(expression, add);
  return sources;
}

function byteSourcesOf(task: Pick<Task, "pieces">): Set<ByteSource> {
  return sourcesOf(task, { memory: false }) as Set<ByteSource>;
}

/** Throws if a source of `task` has changed, or the file behind one that is memory. */
export function verifySources({ pieces }: Pick<Task, "pieces">): void {
  const sources = new Set<ByteSource>();
  const backingFiles = new Set<BackingFile | undefined>();
  function collect({ source }: Bytes<Source>): void {
    if (source instanceof Uint8Array) backingFiles.add(backingFileOf(source));
    else sources.add(source);
  }
  for (const { expression } of pieces) forEachLeaf(expression, collect);
  for (const source of sources) source.verify?.();
  for (const file of backingFiles) file?.verifyInPlace();
}

/** Does a work item on this thread. */
export function runHere({ task, target, staged }: WorkItem, isLarge = false): Outcome {
  const inputs = new Map<Source, Input>();
  const shares: Share[] = [];
  const sources = byteSourcesOf(task);
  // Holding a descriptor for a long task spares each read the search for one.
  const holdsDescriptors = isLarge && sources.size <= MAX_SOURCES;
  try {
    for (const source of sources) {
      const fetched = staged?.get(source);
      const plain = fetched ? mappedReader(fetched.bytes, fetched.map) : inputOf(source);
      const share = holdsDescriptors && !fetched ? source.share?.() : undefined;
      if (share) shares.push(share);
      inputs.set(source, share && "fd" in share.handle ? descriptorInput(share.handle.fd, plain as Read) : plain);
    }
    const place = target?.isBlank && canReplace(target.bytes) ? lend(target.bytes, target) : target?.bytes;
    return runTask(task, (source) => source instanceof Uint8Array ? guarded(source) : inputs.get(source)!, place);
  } finally {
    for (const { release } of shares) release?.();
  }
}

/** A handle for memory, if another thread can reach it where it is. */
export function handleOf(bytes: Uint8Array): Handle | undefined {
  if (bytes.buffer instanceof SharedArrayBuffer) return { shared: bytes };
  const isPrivate = isSpare(bytes);
  return bytes.length > 0 && (isPrivate ? canLend() : canCopyFrom())
    ? { address: lend(bytes).address, byteLength: bytes.length, isPrivate }
    : undefined;
}

/** Describes a work item to another thread, or gives `undefined` if that is impossible. */
export function dispatchOf({ task, target, staged }: WorkItem): Dispatch | undefined {
  const { pieces } = task;
  const sources = [...sourcesOf(task)];
  const handles: Handle[] = [];
  const releases: (() => void)[] = [];
  if (!hasFewSources(sources, task)) return undefined;

  const release = (): void => releases.forEach((undo) => undo());
  const borrowBuffer = (byteLength: number): Uint8Array => {
    const bytes = takeBuffer(Math.max(byteLength, MIN_SPARE_BYTES));
    releases.push(() => giveBackBuffer(bytes));
    return bytes.subarray(0, byteLength);
  };

  function copyOf(source: Uint8Array): Handle {
    const { byteLength, maps } = planStaging(needsOf(pieces, (other) => other === source));
    const bytes = borrowBuffer(byteLength || 1);
    const map = maps.get(source) ?? { starts: [], places: [0] };
    readRanges(guarded(source), map, bytes);
    return { staged: handleOf(bytes)!, map };
  }

  function handleFor(source: Source): Handle | undefined {
    const fetched = staged?.get(source);
    const inner = fetched && handleOf(fetched.bytes);
    if (fetched) return inner && { staged: inner, map: fetched.map };
    if (source instanceof Uint8Array) return handleOf(source) ?? copyOf(source);
    const share = source.share?.();
    if (share?.release) releases.push(share.release);
    return share?.handle;
  }

  try {
    for (const source of sources) {
      const handle = handleFor(source);
      if (!handle) return void release();
      handles.push(handle);
    }
  } catch {
    // The same failure shows when the task runs here, where it is reported.
    return void release();
  }

  // A leaf may be a model's own entry, which refers to much more than a thread needs.
  const number = ({ dtype, shape, byteLength, source, byteOffset, strided }: Bytes<Source>): Bytes<number> => (
    { dtype, shape, byteLength, source: sources.indexOf(source), byteOffset, strided }
  );
  const operations: Expression[] = [];
  const withNumbers = (expression: Resolved): Resolved<number> =>
    rewrite<Bytes<Source>, Bytes<number>>(expression, (node, visit) => {
      if (node.kind === undefined) return number(node);
      const operation = mapInputs(node, visit);
      operations.push(operation);
      return operation;
    });
  const numbered = pieces.map(({ expression, start, end, at }) => ({
    expression: withNumbers(expression),
    start,
    end,
    at,
  }));
  // Without FFI, a thread can write only to shared memory, from which the result is then copied.
  const isReachable = !target || canLend() || target.bytes.buffer instanceof SharedArrayBuffer;
  const detour = isReachable ? undefined : borrowBuffer(target.bytes.length);
  const lengths = sources.map(({ byteLength }) => byteLength);
  return {
    request: {
      operations,
      task: { ...task, pieces: numbered },
      handles,
      target: target && (canLend() ? lend(target.bytes, target) : detour ?? target.bytes),
    },
    async finish(succeeded) {
      try {
        // Node delivers all waiting replies in one turn of the event loop, and each copy takes milliseconds.
        if (succeeded && detour) {
          for (let pausing = pauseIfDue(); pausing; pausing = pauseIfDue()) await pausing;
          target!.bytes.set(detour);
        }
      } finally {
        release();
      }
      if (sources.some(({ byteLength }, i) => byteLength < lengths[i])) throw detached();
    },
  };
}

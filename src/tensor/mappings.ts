// Memory that stands for a part of a file, and how the library reads it.
//
// A mapping shows a rewrite of its file, and touching it after a truncation is a SIGBUS that no JavaScript can catch. So
// the library has the operating system copy from a mapping, which fails with an error instead, and afterwards checks that
// the file is unchanged.
import { canCopyFrom, copyFrom, lend } from "../../ffi/loan.ts";
import type { Range } from "./expression.ts";
import { detached, type Input, readFrom } from "./read.ts";

/** A file that memory stands for. */
export interface BackingFile {
  /** Throws `file-changed` if it was written to or cut short. Being renamed, replaced or deleted is no change. */
  verifyInPlace(): void;
  /** That error. */
  changed(): Error;
}

/** The range of a buffer that maps a file. */
export interface Mapping extends Range {
  readonly file: BackingFile;
  /** What to add to an offset in the buffer for one in the file. */
  readonly shift: number;
}

/** One system call copies less than 2 GiB. */
const MAX_COPY_BYTES = 2 ** 30;

let mappings: WeakMap<ArrayBufferLike, Mapping[]> | undefined;
let copies: WeakMap<Uint8Array, BackingFile> | undefined;

/** Says that `bytes` are a private mapping of `file` from `byteOffset` on. */
export function noteMapping(bytes: Uint8Array, file: BackingFile, byteOffset: number): void {
  const start = bytes.byteOffset;
  mappings ??= new WeakMap();
  const others = mappings.get(bytes.buffer) ?? [];
  mappings.set(bytes.buffer, [...others, { start, end: start + bytes.length, file, shift: byteOffset - start }]);
}

/** Whether this thread has ever mapped a file. */
export function hasMappings(): boolean {
  return mappings !== undefined;
}

/** The mapping that `bytes` lie in, if any. */
export function mappingOf(bytes: Uint8Array): Mapping | undefined {
  return mappings?.get(bytes.buffer)?.find(({ start, end }) =>
    bytes.byteOffset >= start && bytes.byteOffset + bytes.length <= end
  );
}

/**
 * A view of `bytes`, which were read from `file`. A job that reads the view fails if the file has changed, so that a model
 * behaves alike whether its tensors are mapped or copied.
 */
export function backedBy(bytes: Uint8Array, file: BackingFile): Uint8Array {
  if (mappingOf(bytes)) return bytes;
  const view = bytes.subarray();
  copies ??= new WeakMap();
  copies.set(view, file);
  return view;
}

/** The file that must be unchanged for what was read from `bytes` to be right, if there is one. */
export function backingFileOf(bytes: Uint8Array): BackingFile | undefined {
  return mappingOf(bytes)?.file ?? copies?.get(bytes);
}

/** `bytes` in a form that can be read without a crash. The reader must verify their backing file afterwards. */
export function guarded(bytes: Uint8Array): Input {
  const file = mappingOf(bytes)?.file;
  if (!file) return bytes;
  return (target, byteOffset) => {
    if (byteOffset + target.length > bytes.length) throw detached();
    if (!canCopyFrom()) {
      // This leaves a truncation only the moment between the check and the copy.
      file.verifyInPlace();
      return readFrom(bytes, target, byteOffset);
    }
    const address = lend(bytes).address + byteOffset;
    for (let done = 0; done < target.length; done += MAX_COPY_BYTES) {
      const part = target.length <= MAX_COPY_BYTES ? target : target.subarray(done, done + MAX_COPY_BYTES);
      if (!copyFrom(address + done, part)) throw file.changed();
    }
  };
}

/** Fills `target` from `byteOffset` of any memory, and returns it. Throws if its backing file has changed. */
export function verifiedCopy(
  bytes: Uint8Array,
  target: Uint8Array = new Uint8Array(bytes.length),
  byteOffset = 0,
): Uint8Array {
  readFrom(guarded(bytes), target, byteOffset);
  backingFileOf(bytes)?.verifyInPlace();
  return target;
}

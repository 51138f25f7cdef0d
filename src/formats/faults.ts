import { Fault } from "../format/errors.ts";

/** Limits on the time and memory that a hostile file can use. Each is far above what real checkpoints need. */
export const LIMITS = {
  /** Pickle opcodes in one file. A tensor takes about 30. */
  opcodes: 20_000_000,
  /** Python's own pickler gives up at about 330 levels. */
  nesting: 512,
  /** Paths through a pickle. A value counts once for each path that leads to it. */
  paths: 4_000_000,
  nameBytes: 100_000_000,
  axes: 64,
  /** Pickle protocol 0 stores the whole data of an array as one line. */
  lineBytes: 2 ** 28,
  /** One compressed member, which is held in memory while it is read. */
  inflatedMemberBytes: 2 ** 31 - 1,
  /**
   * Inflated members may total `freeBytes` plus `growth` times the file's size. So may tensors that are broadcast or
   * that repeat a storage.
   */
  freeBytes: 2 ** 30,
  growth: 100,
  /** The files of one checkpoint, and the parts of all its tensors. Each rank may hold one part of each tensor. */
  files: 20_000,
  fragments: 4_000_000,
  /** How deeply the cuts of one tensor may nest. A device mesh has a few axes, and each cuts once. */
  cuts: 64,
  /** The largest item in a GGUF header is the vocabulary: up to 20 MB, in under a million values. */
  ggufHeaderBytes: 2 ** 28,
  ggufValues: 20_000_000,
  ggufTensors: 1_000_000,
} as const;

export function corrupt(detail: string): Fault {
  return new Fault("corrupt-checkpoint", `${detail}. Download or save it again.`);
}

export function unsupported(detail: string): Fault {
  return new Fault("unsupported-checkpoint", `${detail}.`);
}

export function overLimit(what: string, limit: number): Fault {
  return new Fault("unsupported-checkpoint", `it is over the limit on ${what}, which is ${limit}.`);
}

/** Throws if `byteLength` is too large for the `sourceBytes` that it is expanded from, as in a zip bomb. */
export function checkGrowth(what: string, byteLength: number, sourceBytes: number): void {
  const limit = LIMITS.freeBytes + LIMITS.growth * sourceBytes;
  if (!(byteLength <= limit)) throw overLimit(what, limit);
}

/** The fault for a file that holds only a part of a model. `what` completes "it is". */
export function partOfCheckpoint(what: string): Fault {
  return unsupported(`it is ${what}, and not a whole model. Name the folder that has the files of all ranks`);
}

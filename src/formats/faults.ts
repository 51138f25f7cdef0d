import { Fault } from "../format/errors.ts";

/** Bounds on what a file can make us do. Each is far above real checkpoints. */
export const LIMITS = {
  /** A tensor takes about 30. */
  opcodes: 20_000_000,
  /** Python's own pickler gives up at about 330 levels. */
  nesting: 512,
  /** A value counts once for each path to it. */
  paths: 4_000_000,
  nameBytes: 100_000_000,
  axes: 64,
  /** Protocol 0 spells an array as one line. */
  lineBytes: 2 ** 28,
  /** One compressed member, which is held in memory while it is read. */
  inflatedMemberBytes: 2 ** 31 - 1,
  /** Inflating may give this much plus `growth` times the file, and so may expanded and repeated views. */
  freeBytes: 2 ** 30,
  growth: 100,
  /** The files of one checkpoint, and the parts of all its tensors, of which each rank may have one. */
  files: 20_000,
  fragments: 4_000_000,
  /** A device mesh has a few axes, and each cuts a tensor once. */
  cuts: 64,
  /** A vocabulary takes up to 20 MB, in under a million values. */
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

/** Throws if `byteLength` is out of proportion to the `sourceBytes` that it is made of. */
export function checkGrowth(what: string, byteLength: number, sourceBytes: number): void {
  const limit = LIMITS.freeBytes + LIMITS.growth * sourceBytes;
  if (!(byteLength <= limit)) throw overLimit(what, limit);
}

/** The fault for a file that holds only a part of a model. `what` completes "it is". */
export function partOfCheckpoint(what: string): Fault {
  return unsupported(`it is ${what}, and not a whole model. Name the folder that has the files of all ranks`);
}

import { Fault } from "../../format/errors.ts";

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
} as const;

export function corrupt(detail: string): Fault {
  return new Fault("corrupt-checkpoint", `${detail}. Download or save it again.`);
}

export function overLimit(what: string, limit: number): Fault {
  return new Fault("unsupported-checkpoint", `it is over the limit on ${what}, which is ${limit}.`);
}

/** Throws if `byteLength` is out of proportion to the `sourceBytes` that it is made of. */
export function checkGrowth(what: string, byteLength: number, sourceBytes: number): void {
  const limit = LIMITS.freeBytes + LIMITS.growth * sourceBytes;
  if (!(byteLength <= limit)) throw overLimit(what, limit);
}

/** How to make one file of each kind of distributed checkpoint. */
const JOINERS = {
  DCP: "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE`",
  "DCP in safetensors": "PyTorch's `consolidate_safetensors_files`",
  ZeRO: "DeepSpeed's `zero_to_fp32.py`",
  ranks: "the trainer that wrote them",
} as const;

/** The fault for a file that holds only a part of a model. `what` completes "it is". */
export function partOfCheckpoint(what: string, kind: keyof typeof JOINERS): Fault {
  return new Fault(
    "unsupported-checkpoint",
    `it is ${what}, and not a whole model. Join the parts with ${JOINERS[kind]} first.`,
  );
}

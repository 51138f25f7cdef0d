// What a reader finds in a file of any format but safetensors, before the tensors have their names.
import type { CheckpointTensor, Packed } from "./array.ts";
import type { Extent } from "./extent.ts";
import type { GgufValue } from "./gguf/values.ts";
import type { ZipMember } from "./zip/member.ts";

/** Something in a checkpoint that does not become a tensor of the model. */
export interface LeftOut {
  /** Its dotted path in the checkpoint. */
  readonly path: string;
  /** What it is. */
  readonly what: string;
  /** Set for a tensor of a GGUF file that is stored in quantized blocks. */
  readonly packed?: Packed;
}

/** A tensor under its full path. */
export interface ContainerEntry {
  readonly path: string;
  /** The top-level key that the tensor is nested under, such as `state_dict`, if it is nested. */
  readonly group: string | undefined;
  readonly found: CheckpointTensor;
  /** Set for a scale that the decoded weights include, or have no use for. */
  readonly isDroppedByDequantizing?: boolean;
}

/** The tensors and the other values in a file. */
export interface ContainerContents {
  readonly tensors: ContainerEntry[];
  /** Values that hold no tensor. */
  readonly others: LeftOut[];
  /** Tensors that `state_dict()` would not give. */
  readonly nonStateTensors: LeftOut[];
}

/** The name for a tensor that is the only content of a file, and so has no path. */
export const BARE_NAME = "tensor";

/** What a checkpoint holds. */
export interface Container extends ContainerContents {
  /** What a summary gives as its format. */
  format: string;
  /** The members of its archives, whose checksums are still to be checked. */
  members: Map<string, ZipMember>;
  /** Pickles that converting has no need to read, but that a Python loader might. */
  readonly unreadPickles: Extent[];
  /** Sentences for the user, such as a warning that its names differ from transformers'. */
  readonly notes: string[];
  /** What a copy in safetensors keeps as its metadata. */
  readonly metadata: Map<string, string>;
  /** Other files that hold data of its tensors, by their paths from its folder. The opener gives each its bytes. */
  readonly dataFiles: Map<string, Extent | undefined>;
  /** If its reader has seen that loading it needs external code: the reason. */
  needsCode?: string;
  /** If it is quantized in a way that its names do not show, so that we cannot pair codes with scales: the evidence. */
  hiddenQuantization?: string;
  gguf?: ReadonlyMap<string, GgufValue>;
}

/** A container with nothing in it yet. */
export function emptyContainer(format: string): Container {
  return {
    format,
    members: new Map(),
    tensors: [],
    others: [],
    nonStateTensors: [],
    unreadPickles: [],
    notes: [],
    metadata: new Map(),
    dataFiles: new Map(),
  };
}

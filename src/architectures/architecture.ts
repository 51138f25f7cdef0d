import type { Dtype } from "../format/dtype.ts";
import { type LoadedNames, renamerOf } from "./renaming.ts";
import { LAYER_KINDS, type LayerKind, layerOf, type ModelTypeRow, type Stacks, templateOf } from "./row.ts";
import { VLLM_STACKS, VLLM_UNSTACKED_TYPES } from "./vllm.ts";

/** A stored tensor as transformers loads it. */
export interface LoadedTensor {
  /** The layers that it becomes. A tensor that is split has several. */
  readonly layers: readonly string[];
  /** The template of the first. */
  readonly template: string;
  /** Absent if the table does not have it. The table has only matrices and stacks of experts. */
  readonly kind?: LayerKind;
  /** Whether it is a layer's weight that is joined with others, or split. */
  readonly isConverted?: boolean;
}

/** One layer of an expert that is stored by itself. */
export interface ExpertLayer {
  /** The name of the module that holds all experts of its block. */
  readonly parent: string;
  readonly index: number;
  /** Such as `up_proj`. */
  readonly projection: string;
}

/** The parts of a tensor's name, if it is that of such a layer. */
export function expertLayerOf(name: string): ExpertLayer | undefined {
  const [, parent, index, projection] = /^(.*\.experts)\.(\d+)\.(\w+)\.weight$/s.exec(name) ?? [];
  return parent === undefined ? undefined : { parent, index: Number(index), projection };
}

/** Answers what transformers does with the tensors of one model. */
export class Architecture {
  /** The `model_type` whose row this is. */
  readonly type: string;
  readonly row: ModelTypeRow;
  /** Its stacks of experts that transformers or vLLM reads expert by expert. */
  readonly stacks: Stacks;
  /** Applies the rules by which transformers renames a tensor. It neither adds nor drops the model's prefix. */
  readonly rename: (stored: string) => LoadedNames;
  readonly #kinds: ReadonlyMap<string, LayerKind>;

  constructor(type: string, row: ModelTypeRow) {
    this.type = type;
    this.row = row;
    this.stacks = row.expertLayout === "stacked" && VLLM_UNSTACKED_TYPES.includes(type) ? VLLM_STACKS : row.stacks;
    this.#kinds = new Map(LAYER_KINDS.flatMap((kind) => row[kind].map((template) => [template, kind])));
    this.rename = renamerOf(row.renames, row.prefix);
  }

  /** Looks a stored tensor up as transformers does: renamed or else as stored, with the model's prefix or without. */
  find(stored: string): LoadedTensor {
    const { names, conversion } = this.rename(stored);
    const renamed = this.#known(names);
    if (renamed) return { ...renamed, isConverted: conversion !== undefined && stored.endsWith(".weight") };
    const found = this.#known([stored]) ?? this.#inStack(names[0]);
    return found ?? { layers: names.map(layerOf), template: templateOf(names[0]) };
  }

  /** The stack that holds `projection`, by the last step of its name. */
  stackOf(projection: string): string | undefined {
    return Object.keys(this.stacks).find((stack) => this.stacks[stack].includes(projection));
  }

  /** A test for the stored tensors that transformers keeps in F32 when it loads the model as `dtype`. */
  keepsInF32(dtype: Dtype): (stored: string) => boolean {
    const { f32, f32InF16, prefix } = this.row;
    const patterns = [...f32, ...dtype === "F16" ? f32InF16 : []].map((source) => new RegExp(source));
    return (stored) =>
      patterns.length > 0 &&
      this.rename(stored).names.some((name) => patterns.some((pattern) => pattern.test(`${prefix}.${name}`)));
  }

  #known(names: readonly string[]): LoadedTensor | undefined {
    const start = `${this.row.prefix}.`;
    const spellings = [
      names,
      names.map((name) => start + name),
      names.map((name) => name.startsWith(start) ? name.slice(start.length) : name),
    ];
    const found = spellings.map((layers) => {
      const template = templateOf(layers[0]);
      return { layers: layers.map(layerOf), template, kind: this.#kinds.get(template) };
    });
    // A name may match both a layer of the base model and the head of another class. The layer is preferred.
    return found.find(({ kind }) => kind && kind !== "head") ?? found.find(({ kind }) => kind);
  }

  /** Finds a single expert's layer by its stack. transformers has no renaming rule for it if only quantized models have it. */
  #inStack(name: string): LoadedTensor | undefined {
    const expert = expertLayerOf(name);
    const stack = expert && this.stackOf(expert.projection);
    return stack === undefined ? undefined : this.#known([`${expert!.parent}.${stack}`]);
  }
}

// The tensors of a model of transformers, under the names and in the order of rows that llama.cpp expects.

import type { Architecture } from "../../architectures/architecture.ts";
import { coreNameOf } from "../../architectures/conventions.ts";
import { BLOCKS, OUTER_TENSORS, RECOMPUTED } from "../../architectures/gguf/families.ts";
import type { TensorRule } from "../../architectures/gguf/family.ts";
import { mlxNamesOf } from "../../architectures/mlx.ts";
import { isWideFloat } from "../../format/dtype.ts";
import { Fault } from "../../format/errors.ts";
import { formatShape, quote, quoteSome } from "../../format/text.ts";
import type { Unresolved } from "../../listing/part.ts";
import { widened } from "../../tensor/apply.ts";
import { concatOf, sliceOf } from "../../tensor/expression.ts";
import { regionOfSpecs, type SliceSpec } from "../../tensor/region.ts";
import { weightedSum } from "../../tensor/sums.ts";
import { literalOf, reshaped, strided, transposed } from "../../tensor/view.ts";
import type { LayerPiece } from "../adapters/change.ts";
import { LayerFinder } from "../adapters/layer_finder.ts";
import type { PlannedTensor } from "./plan.ts";
import { type LanguageModel, numberIn } from "./settings.ts";
import { mxfp4Behind } from "./stored_blocks.ts";

/** Takes the tensors of a language model by its family's rules. Its methods throw a `Fault`. */
export class TensorMapper {
  readonly #model: LanguageModel;
  readonly #tensors: ReadonlyMap<string, Unresolved>;
  readonly #finder: LayerFinder;
  /** What the names of the language model start with, if the table of model types says so. */
  readonly #start: string;
  readonly #prefix: string | undefined;
  readonly #untaken: Set<string>;

  constructor(model: LanguageModel, tensors: ReadonlyMap<string, Unresolved>, architecture: Architecture | undefined) {
    const path = architecture?.row.parts.text_config?.path;
    this.#model = model;
    this.#tensors = tensors;
    this.#finder = new LayerFinder({ tensors, architecture });
    this.#start = path ? `${path}.` : "";
    this.#prefix = architecture?.row.prefix;
    this.#untaken = new Set(tensors.keys().filter((name) => !RECOMPUTED.test(name)));
  }

  /** The number of rows of the embeddings. */
  get vocabularySize(): number {
    const rule = OUTER_TENSORS["token_embd.weight"];
    const [pieces] = this.#find(rule) ?? missing(rule);
    return this.#finder.shapeOf(pieces)[0];
  }

  /** All tensors. `isTied` allows the output layer to be absent. */
  mapAll({ isTied }: { isTied: boolean }): PlannedTensor[] {
    const { family, blocks } = this.#model;
    const outer: Record<string, TensorRule> = { ...OUTER_TENSORS, ...family.outer };
    if (!this.#find(outer["output.weight"])) {
      if (!isTied) missing(outer["output.weight"]);
      if (family.needsOutput) outer["output.weight"] = outer["token_embd.weight"];
    }
    const tensors = Object.entries(outer).flatMap(([name, rule]) => this.#map(name, rule));
    for (let block = 0; block < blocks; block++) {
      for (const [name, rule] of Object.entries(family.block)) {
        tensors.push(
          ...this.#map(`blk.${block}.${name}`, { ...rule, from: `${BLOCKS}.${block}.${rule.from}` }),
        );
      }
    }
    return tensors;
  }

  /** The names of the tensors that were not taken. Only a model with further parts may have any, and only in those. */
  leftOver(): string[] {
    const roots = [BLOCKS, ...Object.values(OUTER_TENSORS).map(({ from }) => from.split(".")[0])];
    const isOfLanguageModel = (name: string): boolean =>
      roots.includes(coreNameOf(name.replace(this.#start, ""), this.#prefix).split(".")[0]);
    const odd = [...this.#untaken].filter((name) => !this.#model.isPart || isOfLanguageModel(name));
    if (odd.length === 0) return [...this.#untaken];
    const detail = `llama.cpp's ${this.#model.family.architecture} has no place for ${quoteSome(odd, 3)}.`;
    throw new Fault("unsupported-job", detail, odd[0]);
  }

  /** The pieces of a tensor, or of each of its experts. */
  #find({ from, shape, projection }: TensorRule): LayerPiece[][] | undefined {
    const finder = this.#finder;
    function under(name: string): LayerPiece[][] | undefined {
      if (shape.length < 3) {
        const pieces = finder.layer(name);
        return pieces && [pieces];
      }
      if (projection === undefined) return finder.experts(name);
      return finder.projections(name, projection) ??
        mlxNamesOf(name, projection).map((each) => finder.experts(each)).find(Boolean);
    }
    return under(this.#start + from) ?? under(from);
  }

  #map(name: string, rule: TensorRule): PlannedTensor[] {
    const layers = this.#find(rule);
    if (!layers) return rule.isOptional ? [] : missing(rule);
    const [[{ target }]] = layers;
    for (const piece of layers.flat()) this.#untaken.delete(piece.target);

    const sizes = { ...this.#model.sizes, vocabulary: this.vocabularySize };
    const shape = rule.shape.map((size) => sizes[size]);
    const isStack = shape.length === 3;
    const start = ["evenOutputs", "oddOutputs"].indexOf(rule.transform!);
    const outputAxis = rule.shape[0] === "experts" ? 1 : 0;
    const wanted = start < 0 ? shape : shape.with(outputAxis, 2 * shape[outputAxis]);
    const matrices = layers.map((pieces) => this.#valuesOf(pieces));
    for (const matrix of matrices) {
      const actual = isStack ? [matrices.length, ...matrix.shape] : matrix.shape;
      if (String(actual) === String(wanted) && isWideFloat(matrix.dtype)) continue;
      const detail = `${quote(target)} gives ${matrix.dtype} ${
        formatShape(actual)
      }, where its configuration has floats of ${formatShape(wanted)}.`;
      throw new Fault("unsupported-job", detail, target);
    }

    const values = joinedRows(matrices.map((matrix) => this.#transformed(matrix, rule)));
    const blocks = isStack ? mxfp4Behind(this.#tensors.get(target)!, start < 0 ? null : [start, null, 2]) : undefined;
    return [{ name, shape, values, blocks }];
  }

  #valuesOf(pieces: readonly LayerPiece[]): Unresolved {
    return joinedRows(pieces.map(({ target, expert, isTransposed, outputs }) => {
      const tensor = this.#tensors.get(target)!;
      const matrix = expert === undefined ? tensor : sliced(tensor, [expert]);
      const oriented = isTransposed ? transposed(matrix) : matrix;
      return outputs ? sliced(oriented, [outputs]) : oriented;
    }));
  }

  /** Applies a rule's transform to a tensor, or to one of its experts. */
  #transformed(values: Unresolved, { transform, shape }: TensorRule): Unresolved {
    if (transform === "pairRows") return withRowsPaired(values, this.#model.sizes.head);
    if (transform === "addOne") return plusOne(values, 1);
    if (transform === "addOneToQueries") return plusOne(values, attentionRatioOf(this.#model));
    if (transform === undefined) return values;
    const outputs = [transform === "evenOutputs" ? 0 : 1, null, 2] as const;
    return sliced(values, shape.length === 3 ? [outputs] : [null, outputs]);
  }
}

function missing({ from }: TensorRule): never {
  throw new Fault("tensor-not-found", `it lacks the tensor ${quote(from)} of its language model.`, from);
}

function sliced(values: Unresolved, specs: readonly SliceSpec[]): Unresolved {
  return sliceOf(values, regionOfSpecs(values.shape, specs));
}

function joinedRows(matrices: readonly Unresolved[]): Unresolved {
  const isMixed = matrices.some(({ dtype }) => dtype !== matrices[0].dtype);
  return concatOf(isMixed ? matrices.map((matrix) => widened(matrix)) : matrices, 0);
}

/** Within each head, puts row `i` of the second half after row `i` of the first. */
function withRowsPaired(values: Unresolved, headSize: number): Unresolved {
  const [rows, columns = 1] = values.shape;
  const half = headSize / 2;
  const paired = strided(values, [rows / headSize, half, 2, columns], [headSize * columns, columns, half * columns, 1]);
  return reshaped(paired, values.shape);
}

function plusOne(values: Unresolved, factor: number): Unresolved {
  const ones = literalOf<never>("F32", new Float32Array(values.shape[0]).fill(1));
  return weightedSum([[values, factor], [ones, factor]]);
}

/** The model's scale of attention over the one that llama.cpp assumes. */
function attentionRatioOf({ family, settings, sizes, blocks }: LanguageModel): number {
  const assumed = blocks === family.blocksScaledByWidth ? Math.floor(sizes.hidden / sizes.heads) : sizes.head;
  return Math.sqrt(assumed / numberIn(settings, "query_pre_attn_scalar"));
}

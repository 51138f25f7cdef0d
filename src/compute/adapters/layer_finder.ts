// Finds the layers of a loaded model among the tensors that its checkpoint stores. An adapter has the names of the
// former, and transformers renames, splits, joins and stacks tensors as it loads them.

import { type Architecture, expertLayerOf } from "../../architectures/architecture.ts";
import { coreNameOf } from "../../architectures/conventions.ts";
import { orientedStacks, type ShapesByName } from "../../architectures/stacks.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import type { LayerPiece } from "./change.ts";

/** The shapes of a base's tensors, and its architecture if that is known. */
export interface BaseLayers {
  readonly tensors: ShapesByName;
  readonly architecture: Architecture | undefined;
}

/** One tensor of the loaded model. */
interface LoadedParameter {
  /** The pieces of each expert's matrix, or of the one layer. A fused layer has a piece for each stored projection. */
  readonly layers: LayerPiece[][];
  readonly isStack: boolean;
  /** The name of a stored tensor whose values the loader rearranges in a way that pieces cannot express. */
  readonly rearranged?: string;
}

/** Looks names up as they are, or else without the steps that vary before a language model. */
class NameIndex {
  readonly exact: ReadonlyMap<string, LoadedParameter>;
  readonly #prefix: string | undefined;
  readonly #byCore: ReadonlyMap<string, string[]>;
  readonly #byRest: ReadonlyMap<string, string[]>;

  constructor(exact: ReadonlyMap<string, LoadedParameter>, prefix: string | undefined) {
    this.exact = exact;
    this.#prefix = prefix;
    this.#byCore = Map.groupBy(exact.keys(), (name) => coreNameOf(name, prefix));
    this.#byRest = Map.groupBy(exact.keys(), withoutFirstStep);
  }

  byCore(name: string): LoadedParameter | undefined {
    return this.#only(this.#byCore.get(coreNameOf(name, this.#prefix)));
  }

  /** For a model that has one step more than the other, as one with a head has over the bare one. */
  byRest(name: string): LoadedParameter | undefined {
    const rest = withoutFirstStep(name);
    return (rest.includes(".") ? this.exact.get(rest) : undefined) ?? this.#only(this.#byRest.get(name));
  }

  #only(names: readonly string[] = []): LoadedParameter | undefined {
    return names.length === 1 ? this.exact.get(names[0]) : undefined;
  }
}

function withoutFirstStep(name: string): string {
  return name.slice(name.indexOf(".") + 1);
}

/** The layers of one base. */
export class LayerFinder {
  readonly #base: BaseLayers;
  /** By the names after loading, and by the stored ones, which adapters from older versions of transformers have. */
  readonly #indexes: readonly NameIndex[];

  constructor(base: BaseLayers) {
    const { tensors, architecture } = base;
    const stored = new Map(Array.from(tensors.keys(), (target) => [target, wholeTensor(target)]));
    const maps = architecture ? [loadedParametersOf(tensors, architecture), stored] : [stored];
    this.#base = base;
    this.#indexes = maps.map((map) => new NameIndex(map, architecture?.row.prefix));
  }

  /** The pieces of the tensor `name`, unless it is a stack that is not stored as one. Throws a `Fault`. */
  layer(name: string): LayerPiece[] | undefined {
    const found = this.#parameter(name);
    if (found && !found.isStack) return found.layers[0];
    if (found) {
      const [{ target, expert }, ...others] = found.layers[0];
      return expert !== undefined && others.length === 0 ? [{ target }] : undefined;
    }
    const { architecture } = this.#base;
    const expert = architecture && expertLayerOf(architecture.rename(name).renamed);
    const stack = expert && architecture.stackOf(expert.projection);
    if (!stack) return undefined;
    const position = architecture.stacks[stack].indexOf(expert.projection);
    return this.projections(`${expert.parent}.${stack}`, position)?.[expert.index];
  }

  /** For each expert, the pieces of its matrix in the stack `name`. Throws a `Fault`. */
  experts(name: string): LayerPiece[][] | undefined {
    const found = this.#parameter(name);
    if (!found || found.isStack) return found?.layers;
    const [{ target }] = found.layers[0];
    const { shape } = this.#base.tensors.get(target)!;
    return shape.length === 3 ? Array.from({ length: shape[0] }, (_, expert) => [{ target, expert }]) : undefined;
  }

  /** The same for one of the projections that the stack holds, such as the second of gate and up. */
  projections(name: string, position: number): LayerPiece[][] | undefined {
    const leaf = name.slice(name.lastIndexOf(".") + 1);
    const stacks = this.#base.architecture?.stacks ?? {};
    if (!Object.hasOwn(stacks, leaf)) return undefined;
    const count = stacks[leaf].length;
    return this.experts(name)?.map((pieces) => {
      if (pieces.length === count) return [pieces[position]];
      const outputs = this.shapeOf(pieces)[0] / count;
      return [{ ...pieces[0], outputs: [position * outputs, (position + 1) * outputs] }];
    });
  }

  /** The shape of the layer that `pieces` make, with its outputs first. */
  shapeOf(pieces: readonly LayerPiece[]): number[] {
    const shapes = pieces.map(({ target, expert, isTransposed, outputs }) => {
      const matrix = this.#base.tensors.get(target)!.shape.slice(expert === undefined ? 0 : 1);
      const oriented = isTransposed ? matrix.toReversed() : matrix;
      return outputs ? oriented.with(0, outputs[1] - outputs[0]) : oriented;
    });
    return [shapes.reduce((sum, [rows]) => sum + rows, 0), ...shapes[0].slice(1)];
  }

  #parameter(name: string): LoadedParameter | undefined {
    const first = (find: (index: NameIndex) => LoadedParameter | undefined): LoadedParameter | undefined =>
      this.#indexes.map(find).find(Boolean);
    const found = first((index) => index.exact.get(name)) ?? first((index) => index.byCore(name)) ??
      this.#underNewerName(name) ?? first((index) => index.byRest(name));
    if (found?.rearranged === undefined) return found;
    throw new Fault(
      "unsupported-job",
      `it changes ${quote(name)}, for which transformers rearranges the values of ${quote(found.rearranged)} in a ` +
        "way that is not implemented. Merge it with PEFT.",
      name,
    );
  }

  /** For an adapter that has a checkpoint's old names, on a base that was saved with the new ones. */
  #underNewerName(name: string): LoadedParameter | undefined {
    const loaded = this.#base.architecture?.rename(name);
    return loaded && !loaded.conversion ? this.#indexes[0].byCore(loaded.renamed) : undefined;
  }
}

function wholeTensor(target: string): LoadedParameter {
  return { layers: [[{ target }]], isStack: false };
}

function loadedParametersOf(tensors: ShapesByName, architecture: Architecture): Map<string, LoadedParameter> {
  const parameters = new Map<string, LoadedParameter>();
  const transposition = new Map(orientedStacks(tensors, architecture).map((stack) => [stack.name, stack.isTransposed]));
  function add(
    name: string,
    piece: LayerPiece,
    { expert, position = 0 }: { expert?: number; position?: number },
  ): void {
    if (!parameters.has(name)) parameters.set(name, { layers: [], isStack: expert !== undefined });
    const { layers } = parameters.get(name)!;
    layers[expert ?? 0] ??= [];
    layers[expert ?? 0][position] = piece;
  }

  for (const [target, { shape }] of tensors) {
    const { names, renamed, conversion, position } = architecture.rename(target);
    const single = expertLayerOf(renamed);
    const stack = single && architecture.stackOf(single.projection);
    if (conversion === "other") {
      for (const name of names) parameters.set(name, { ...wholeTensor(target), rearranged: target });
    } else if (conversion === "split") {
      const rows = shape[0] / names.length;
      names.forEach((name, i) => add(name, { target, outputs: [i * rows, (i + 1) * rows] }, {}));
    } else if (stack && single.index < tensors.size) {
      const name = conversion ? names[0] : `${single.parent}.${stack}`;
      add(name, { target }, { expert: single.index, position: architecture.stacks[stack].indexOf(single.projection) });
    } else if (shape.length === 3 && architecture.find(target).kind === "experts" && !shape.includes(0)) {
      const isTransposed = transposition.get(target) ?? architecture.row.isStackTransposed;
      for (let expert = 0; expert < shape[0]; expert++) {
        add(names[0], { target, expert, isTransposed }, { expert, position });
      }
    } else add(names[0], { target }, { position });
  }
  // A parameter of which the base lacks an expert or a projection cannot be changed as a whole.
  const isComplete = ({ layers }: LoadedParameter): boolean =>
    [...layers].every((pieces) => pieces && [...pieces].every(Boolean));
  return new Map([...parameters].filter(([, parameter]) => isComplete(parameter)));
}

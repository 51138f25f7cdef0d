// Experts in their two layouts: a stack of three axes for each projection of a block, or a matrix for each expert.

import { Fault } from "../format/errors.ts";
import type { Description } from "../format/shape.ts";
import { formatShape, quote } from "../format/text.ts";
import { concatOf, type Expression, type Leaf, sliceOf } from "../tensor/expression.ts";
import { regionOfSpecs } from "../tensor/region.ts";
import { reshaped, transposed } from "../tensor/view.ts";
import { type Architecture, expertLayerOf } from "./architecture.ts";

type ExpressionsByName<L extends Leaf> = ReadonlyMap<string, Expression<L>>;

/** The shapes of a model's tensors. */
export type ShapesByName = ReadonlyMap<string, Pick<Description, "shape">>;

/** A stored stack that can be taken apart. */
interface ExpertStack {
  readonly name: string;
  /** The start of its experts' names. */
  readonly parent: string;
  readonly projections: readonly string[];
  readonly shape: readonly number[];
}

/** Splits each stack that a loader also reads expert by expert into its matrices, by their names. Throws a `Fault`. */
export function unstack<L extends Leaf>(
  tensors: ExpressionsByName<L>,
  architecture: Architecture,
): Map<string, ExpressionsByName<L>> {
  return new Map(
    orientedStacks(tensors, architecture).map((
      stack,
    ) => [stack.name, expertsOf(tensors.get(stack.name)!, stack, stack.isTransposed)]),
  );
}

/** Those stacks, and whether each holds its experts as inputs by outputs. Throws a `Fault`. */
export function orientedStacks(
  tensors: ShapesByName,
  architecture: Architecture,
): (ExpertStack & { isTransposed: boolean })[] {
  const blocks = Map.groupBy(stacksAmong(tensors, architecture), ({ parent }) => parent);
  return [...blocks.values()].flatMap((siblings) => {
    const isTransposed = areTransposed(siblings) ?? architecture.row.isStackTransposed;
    return siblings.map((stack) => ({ ...stack, isTransposed }));
  });
}

function stacksAmong(tensors: ShapesByName, architecture: Architecture): ExpertStack[] {
  const stacks: ExpertStack[] = [];
  for (const [name, { shape }] of tensors) {
    if (shape.length !== 3) continue;
    const { kind, layers: [loaded] } = architecture.find(name);
    const leaf = loaded.slice(loaded.lastIndexOf(".") + 1);
    if (kind !== "experts" || !Object.hasOwn(architecture.stacks, leaf)) continue;
    const parent = (name.endsWith(`.experts.${leaf}`) ? name : loaded).slice(0, -leaf.length - 1);
    stacks.push({ name, parent, projections: architecture.stacks[leaf], shape });
  }
  return stacks;
}

/**
 * Whether the stacks hold each expert as inputs by outputs. That varies among checkpoints of one model type. The shapes
 * tell only if the gate and up projections share a stack.
 */
function areTransposed(siblings: readonly ExpertStack[]): boolean | undefined {
  const gateUp = siblings.find(({ projections }) => projections.length === 2);
  if (!gateUp) return undefined;
  const [, first, second] = gateUp.shape;
  const down = String(siblings.find(({ projections }) => projections.length === 1)?.shape.slice(1));
  if (down === String([second, first / 2])) return false;
  if (down === String([second / 2, first])) return true;
  const detail = `its experts ${quote(gateUp.name)} are ${
    formatShape(gateUp.shape)
  }, and no down projection fits that.`;
  throw new Fault("unsupported-job", detail, gateUp.name);
}

function expertsOf<L extends Leaf>(
  tensor: Expression<L>,
  stack: ExpertStack,
  isTransposed: boolean,
): ExpressionsByName<L> {
  const { parent, projections, shape } = stack;
  const outputs = shape[isTransposed ? 2 : 1] / projections.length;
  const experts = new Map<string, Expression<L>>();
  for (let index = 0; index < shape[0]; index++) {
    const matrix = sliceOf(tensor, regionOfSpecs(shape, [index]));
    const oriented = isTransposed ? transposed(matrix) : matrix;
    for (const [i, projection] of projections.entries()) {
      const region = regionOfSpecs(oriented.shape, [[i * outputs, (i + 1) * outputs]]);
      experts.set(`${parent}.${index}.${projection}.weight`, sliceOf(oriented, region));
    }
  }
  return experts;
}

/** `tensors` with its experts stacked, if an unquantized model of this type loads only that way. Throws a `Fault`. */
export function restack<L extends Leaf>(
  tensors: ExpressionsByName<L>,
  architecture: Architecture,
): ExpressionsByName<L> {
  if (architecture.row.expertLayout === "joined") return tensors;
  const groups = Map.groupBy(tensors.keys(), (name) => {
    const expert = expertLayerOf(name);
    const stack = expert && architecture.find(name).kind === "experts" && architecture.stackOf(expert.projection);
    return stack ? `${expert.parent}.${stack}` : name;
  });
  if (groups.keys().every((name) => tensors.has(name))) return tensors;
  return new Map(
    Array.from(groups, ([name, members]) => [
      name,
      members[0] === name ? tensors.get(name)! : stacked(tensors, members, architecture),
    ]),
  );
}

function stacked<L extends Leaf>(
  tensors: ExpressionsByName<L>,
  members: string[],
  architecture: Architecture,
): Expression<L> {
  const { parent, projection } = expertLayerOf(members[0])!;
  const projections = architecture.stacks[architecture.stackOf(projection)!];
  const { dtype, shape } = tensors.get(members[0])!;
  const { isStackTransposed } = architecture.row;
  const experts = Array.from({ length: Math.ceil(members.length / projections.length) }, (_, index) => {
    const matrices = projections.map((each) => {
      const name = `${parent}.${index}.${each}.weight`;
      const matrix = tensors.get(name);
      if (matrix?.dtype === dtype && String(matrix.shape) === String(shape)) return matrix;
      const detail = `its experts load only stacked, and ${quote(name)} is missing or is not ${dtype} ${
        formatShape(shape)
      }.`;
      throw new Fault("unsupported-job", detail, name);
    });
    const joined = concatOf(matrices, 0);
    const expert = isStackTransposed ? transposed(joined) : joined;
    return reshaped(expert, [1, ...expert.shape]);
  });
  return concatOf(experts, 0);
}

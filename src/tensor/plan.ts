// Which range of each operation a range of an expression is made from.
//
// An expression may use an operation twice, as a blend of a weight with its adapted form does. Computing it for each use
// would double the work at each link of a chain of such steps, so uses whose ranges overlap are served by one node.
import { codecOf, type Simplified, type SimplifiedOperation } from "./codecs.ts";
import { isFork, MAX_DEPTH, type Range, tooDeep } from "./expression.ts";
import { groupRanges } from "./range_groups.ts";

/** A range of an expression, with the nodes that give its inputs. */
export interface PlanNode<Source> extends Range {
  readonly expression: Simplified<Source>;
  /** Empty for a leaf, for an empty range, and if `shared` gives the bytes. */
  inputs: PlanNode<Source>[];
  /** The node that computes these bytes, for this use and for others. */
  shared?: PlanNode<Source>;
}

/** How to compute a range of an expression. */
export interface Plan<Source> {
  readonly root: PlanNode<Source>;
  /** All nodes that read or compute something. */
  readonly nodes: readonly PlanNode<Source>[];
  /** Those that serve several uses. Each comes after any that it is made from. */
  readonly shared: readonly PlanNode<Source>[];
}

/** Plans `range` of `expression`. It reads nothing. */
export function planOf<Source>(expression: Simplified<Source>, range: Range): Plan<Source> {
  const nodes: PlanNode<Source>[] = [];
  const shared: PlanNode<Source>[] = [];
  const usesOfForks = new Map<Simplified<Source>, PlanNode<Source>[]>();
  for (const fork of forksOf(expression)) usesOfForks.set(fork, []);

  function use(expression: Simplified<Source>, { start, end }: Range): PlanNode<Source> {
    const node = { expression, start, end, inputs: [] };
    if (end <= start) return node;
    if (isFork(expression)) usesOfForks.get(expression)!.push(node);
    else expand(node);
    return node;
  }

  function expand(node: PlanNode<Source>): void {
    nodes.push(node);
    if (node.expression.kind === undefined) return;
    const operation = node.expression as SimplifiedOperation;
    const ranges = codecOf(operation).inputRanges(operation, node);
    node.inputs = ranges.map((range, i) => use(operation.inputs[i] as Simplified<Source>, range));
  }

  const root = use(expression, range);
  // In this order, all uses of a fork are known by the time that it is reached.
  for (const [fork, uses] of [...usesOfForks].reverse()) {
    for (const { start, end, members } of groupRanges(uses, -1)) {
      if (members.length === 1) {
        expand(members[0]);
        continue;
      }
      const node = { expression: fork, start, end, inputs: [] };
      for (const member of members) member.shared = node;
      shared.push(node);
      expand(node);
    }
  }
  return { root, nodes, shared: shared.reverse() };
}

/** The forks of `root`, each after those that it is made from. Throws if `root` is too deep. */
function forksOf<Source>(root: Simplified<Source>): Iterable<Simplified<Source>> {
  const heights = new Map<Simplified<Source>, number>();
  function heightOf(expression: Simplified<Source>): number {
    if (expression.kind === undefined) return 0;
    const known = heights.get(expression);
    if (known !== undefined) return known;
    let height = 1;
    for (const input of expression.inputs) height = Math.max(height, 1 + heightOf(input as Simplified<Source>));
    if (height > MAX_DEPTH) throw tooDeep();
    if (isFork(expression)) heights.set(expression, height);
    return height;
  }
  heightOf(root);
  return heights.keys();
}

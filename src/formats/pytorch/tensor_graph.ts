// The part of a pickle's object graph that leads to tensors.
import { countGarbage } from "../../../ffi/garbage.ts";
import type { CheckpointTensor } from "../array.ts";
import { LIMITS, overLimit } from "../faults.ts";
import { objectsIn } from "../numpy/numpy.ts";
import { type Child, childrenOf, opaqueArguments } from "./structure.ts";
import { attributesOf, findTensor, type PickleContext, unknownWrapper } from "./torch_tensor.ts";
import { PickleCall, type PickleValue } from "./values.ts";

/** Roughly the garbage that inspecting one value creates. */
const VISIT_GARBAGE_BYTES = 1000;
const NO_CHILDREN: readonly Child[] = [];

/** A value that is a tensor, or that contains one at some depth. */
export interface GraphNode {
  /** Set if the value itself is a tensor. */
  found: CheckpointTensor | undefined;
  children: readonly Child[];
}

type TensorGraph = Map<PickleValue, GraphNode>;

/**
 * The values that contain each value. Most have one parent, and a list for each would take more memory than the
 * tensors.
 */
interface Parents {
  readonly first: Map<PickleValue, PickleValue>;
  readonly others: Map<PickleValue, PickleValue[]>;
}

/**
 * Finds the values from which a tensor can be reached, visiting each value once. Naming the tensors then enters no
 * other value, so cycles and repeated references elsewhere in the pickle cost nothing. Throws a `Fault`.
 */
export function tensorGraphOf(context: PickleContext): TensorGraph {
  const { graph, parents, objectArrays } = findTensors(context);
  addAncestors(graph, parents);
  // A NumPy array of Python objects is a container if it holds a tensor. Otherwise it is a tensor of an unsupported
  // dtype.
  const leaves = objectArrays.filter((value) => !graph.has(value));
  for (const value of leaves) graph.set(value, { found: findTensor(value, context), children: NO_CHILDREN });
  if (leaves.length > 0) addAncestors(graph, parents);
  // A function that we do not know could do anything with a tensor that is passed to it.
  for (const [value, node] of graph) {
    if (!node.found && opaqueArguments(value).some((arg) => graph.has(arg))) {
      node.found = unknownWrapper((value as PickleCall).name);
    }
  }
  return graph;
}

/** Searches breadth first. The graph that it returns has only the tensors. */
function findTensors(context: PickleContext): { graph: TensorGraph; parents: Parents; objectArrays: PickleValue[] } {
  const { root } = context.document;
  const graph: TensorGraph = new Map();
  const parents: Parents = { first: new Map([[root, root]]), others: new Map() };
  const objectArrays: PickleValue[] = [];
  let references = 0;
  // The map is also the queue: its iterator reaches the keys that are added during the loop.
  for (const value of parents.first.keys()) {
    countGarbage(VISIT_GARBAGE_BYTES);
    const isObjectArray = objectsIn(value) !== undefined;
    if (isObjectArray) objectArrays.push(value);
    const found = isObjectArray ? undefined : findTensor(value, context);
    const attributes = found && value instanceof PickleCall ? attributesOf(value) : undefined;
    if (found) {
      const children = attributes ? [{ key: undefined, value: attributes, isNonState: true }] : NO_CHILDREN;
      graph.set(value, { found, children });
    }
    const inside = found ? [attributes ?? null] : valuesIn(value);
    // Many objects can share one long list of arguments, so the number of opcodes does not bound this.
    references += inside.length;
    if (references > LIMITS.opcodes) throw overLimit("references between values", LIMITS.opcodes);
    for (const child of inside) {
      if (typeof child === "object" && child !== null) addParent(parents, child, value);
    }
  }
  return { graph, parents, objectArrays };
}

function valuesIn(value: PickleValue): readonly PickleValue[] {
  return Array.isArray(value) ? value : [...childrenOf(value).map((child) => child.value), ...opaqueArguments(value)];
}

function addParent({ first, others }: Parents, child: PickleValue, parent: PickleValue): void {
  if (!first.has(child)) first.set(child, parent);
  else if (others.has(child)) others.get(child)!.push(parent);
  else others.set(child, [parent]);
}

function addAncestors(graph: TensorGraph, { first, others }: Parents): void {
  for (const value of graph.keys()) {
    for (const parent of [first.get(value)!, ...others.get(value) ?? []]) {
      if (!graph.has(parent)) graph.set(parent, { found: undefined, children: childrenOf(parent) });
    }
  }
}

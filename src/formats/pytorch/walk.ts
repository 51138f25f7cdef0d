// From a pickle's graph to named tensors.
import { collectAfter, countGarbage } from "../../../ffi/garbage.ts";
import type { CheckpointTensor } from "../array.ts";
import { BARE_NAME, type ContainerContents } from "../container.ts";
import { LIMITS, overLimit } from "../faults.ts";
import { objectsIn } from "../numpy/numpy.ts";
import { type Child, childrenOf, describeValue, isModule, opaqueArguments } from "./structure.ts";
import { attributesOf, findTensor, type PickleContext, unknownWrapper } from "./torch_tensor.ts";
import { PickleCall, type PickleValue } from "./values.ts";

/** A recurrent layer's second list of its parameters. It is known by name too, for an archive that declares nothing. */
const FLAT_WEIGHTS = "_flat_weights";
/** About what looking at one value leaves behind. */
const VISIT_GARBAGE_BYTES = 1000;
const NONE: readonly Child[] = [];

/** A value that is or holds a tensor. */
interface GraphNode {
  found: CheckpointTensor | undefined;
  children: readonly Child[];
}

/**
 * Finds the values from which a tensor can be reached, visiting each once. The walk then enters no others, so cycles
 * and repeated references among those cost nothing.
 */
function findHolders(root: PickleValue, context: PickleContext): Map<PickleValue, GraphNode> {
  // Most values have one parent, and a list for each would take more memory than the tensors do.
  const parents = new Map<PickleValue, PickleValue>([[root, root]]);
  const laterParents = new Map<PickleValue, PickleValue[]>();
  const holders = new Map<PickleValue, GraphNode>();
  const objectArrays: PickleValue[] = [];
  let steps = 0;
  for (const value of parents.keys()) {
    countGarbage(VISIT_GARBAGE_BYTES);
    if (objectsIn(value)) objectArrays.push(value);
    const found = objectArrays.at(-1) === value ? undefined : findTensor(value, context);
    const attributes = found && value instanceof PickleCall ? attributesOf(value) : undefined;
    if (found) {
      holders.set(value, { found, children: attributes ? [{ key: undefined, value: attributes, aside: true }] : NONE });
    }
    const inside = found ? [attributes ?? null] : valuesIn(value);
    // Many objects can share one long list of arguments.
    steps += inside.length;
    if (steps > LIMITS.opcodes) throw overLimit("references between values", LIMITS.opcodes);
    for (const child of inside) {
      if (typeof child !== "object" || child === null) continue;
      if (!parents.has(child)) parents.set(child, value);
      else if (laterParents.get(child)?.push(value) === undefined) laterParents.set(child, [value]);
    }
  }
  const addParents = (): void => {
    for (const value of holders.keys()) {
      for (const parent of [parents.get(value)!, ...laterParents.get(value) ?? []]) {
        if (!holders.has(parent)) holders.set(parent, { found: undefined, children: childrenOf(parent) });
      }
    }
  };
  addParents();
  // An array of objects is a container if it holds an array, and else a tensor that has no dtype here.
  const barren = objectArrays.filter((value) => !holders.has(value));
  for (const value of barren) holders.set(value, { found: findTensor(value, context), children: NONE });
  if (barren.length > 0) addParents();
  for (const [value, holder] of holders) {
    if (!holder.found && opaqueArguments(value).some((arg) => holders.has(arg))) {
      holder.found = unknownWrapper((value as PickleCall).name);
    }
  }
  return holders;
}

function joinPath(path: string | undefined, key: string | undefined): string | undefined {
  if (key === undefined) return path;
  return path === undefined ? key : `${path}.${key}`;
}

function valuesIn(value: PickleValue): readonly PickleValue[] {
  return Array.isArray(value) ? value : [...childrenOf(value).map((child) => child.value), ...opaqueArguments(value)];
}

/** Adds what the document of `context` holds to `listing`, under `prefix`. Throws a `Fault`. */
export function walk(context: PickleContext, listing: ContainerContents, prefix?: string): void {
  const { root } = context.document;
  const holders = findHolders(root, context);
  const open = new Set<PickleValue>();
  let paths = 0;
  let nameBytes = 0;
  collectAfter(holders.size);

  /** Whether `value` is a tensor or a container, and not a TorchScript object such as a submodule. */
  const isAttribute = (value: PickleValue): boolean =>
    !(value instanceof PickleCall && value.name.startsWith("__torch__."));

  /**
   * `quiet` is set inside modules, whose settings and empty slots are of no interest. `owner` has the parameters and
   * buffers of the TorchScript module whose attributes `value` holds.
   */
  function visit(
    value: PickleValue,
    path: string | undefined,
    place: { group: string | undefined; aside: boolean; quiet: boolean },
    owner?: ReadonlySet<string>,
  ): void {
    if (++paths > LIMITS.paths) throw overLimit("paths to values", LIMITS.paths);
    nameBytes += path?.length ?? 0;
    if (nameBytes > LIMITS.nameBytes) throw overLimit("the length of all names", LIMITS.nameBytes);
    const holder = holders.get(value);
    if (!holder) {
      if (!place.quiet) listing.others.push({ path: path ?? "", what: describeValue(value) });
      return;
    }
    if (open.has(value)) return;
    if (open.size >= LIMITS.nesting) throw overLimit("nesting", LIMITS.nesting);
    const { found, children } = holder;
    const name = path ?? BARE_NAME;
    if (found && place.aside) {
      listing.nonStateTensors.push({ path: name, what: "a tensor that is neither a parameter nor a buffer" });
    } else if (found) listing.tensors.push({ path: name, group: place.group, found });
    if (children.length === 0 || (found && "code" in found)) return;

    const module = isModule(value);
    if (module && !place.quiet) {
      listing.others.push({ path: path ?? "", what: `the settings of the module ${value.name}` });
    }
    // A module's children are part of its state's names, so they are no wrappers.
    const group = place.group ?? path ?? (module ? "" : undefined);
    open.add(value);
    const declared = owner ?? (value instanceof PickleCall ? context.document.stateNamesOf?.(value.name) : undefined);
    for (const { key, value: child, aside: isOutside = false } of children) {
      const aside = isOutside || (key === FLAT_WEIGHTS && context.document.stateNamesOf !== undefined) ||
        (key !== undefined && declared !== undefined && isAttribute(child) && !declared.has(key));
      const childPath = joinPath(path, key);
      // A state dict's own attributes are only version numbers.
      const quiet = place.quiet || module || isOutside ||
        (key === undefined && (value as PickleCall).name === "collections.OrderedDict");
      visit(child, childPath, { group, aside: place.aside || aside, quiet }, key === undefined ? declared : undefined);
    }
    open.delete(value);
  }

  visit(root, prefix, { group: undefined, aside: false, quiet: false });
}

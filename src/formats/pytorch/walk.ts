// Lists the tensors of a pickle under their dotted paths, as `state_dict()` would name them.
import { collectAfter } from "../../../ffi/garbage.ts";
import type { CheckpointTensor } from "../array.ts";
import { BARE_NAME, type ContainerContents } from "../container.ts";
import { LIMITS, overLimit } from "../faults.ts";
import { type Child, describeValue, isModule } from "./structure.ts";
import { tensorGraphOf } from "./tensor_graph.ts";
import type { PickleContext } from "./torch_tensor.ts";
import { PickleCall, type PickleValue } from "./values.ts";

/**
 * A recurrent layer's second list of its parameters. Old TorchScript declares no state, so the name must identify it.
 */
const FLAT_WEIGHTS = "_flat_weights";

/** Where a value lies in the pickle. */
interface WalkPosition {
  /** Absent at the root. */
  readonly path: string | undefined;
  /** As in `ContainerEntry`. */
  readonly group: string | undefined;
  /** Whether it is outside what `state_dict()` would give. */
  readonly isNonState: boolean;
  /** Whether values that hold no tensor go unreported, as the settings and the empty slots of a module do. */
  readonly isQuiet: boolean;
  /** If the value holds the attributes of a TorchScript module: the names of that module's parameters and buffers. */
  readonly stateNames: ReadonlySet<string> | undefined;
}

/** Adds what the document of `context` holds to `contents`, under `prefix`. Throws a `Fault`. */
export function walk(context: PickleContext, contents: ContainerContents, prefix?: string): void {
  const { root, stateNamesOf } = context.document;
  const graph = tensorGraphOf(context);
  const ancestors = new Set<PickleValue>();
  let paths = 0;
  let nameBytes = 0;
  collectAfter(graph.size);

  function countPath(path = ""): void {
    paths++;
    nameBytes += path.length;
    if (paths > LIMITS.paths) throw overLimit("paths to values", LIMITS.paths);
    if (nameBytes > LIMITS.nameBytes) throw overLimit("the length of all names", LIMITS.nameBytes);
  }

  function addTensor(found: CheckpointTensor, { path = BARE_NAME, group, isNonState }: WalkPosition): void {
    if (isNonState) contents.nonStateTensors.push({ path, what: "a tensor that is neither a parameter nor a buffer" });
    else contents.tensors.push({ path, group, found });
  }

  function visit(value: PickleValue, position: WalkPosition): void {
    countPath(position.path);
    const node = graph.get(value);
    if (!node) {
      if (!position.isQuiet) contents.others.push({ path: position.path ?? "", what: describeValue(value) });
      return;
    }
    if (ancestors.has(value)) return;
    if (ancestors.size >= LIMITS.nesting) throw overLimit("nesting", LIMITS.nesting);
    const { found, children } = node;
    if (found) addTensor(found, position);
    if (children.length === 0 || (found && "code" in found)) return;
    ancestors.add(value);
    visitChildren(value, children, position);
    ancestors.delete(value);
  }

  function visitChildren(parent: PickleValue, children: readonly Child[], position: WalkPosition): void {
    const { path } = position;
    const className = parent instanceof PickleCall ? parent.name : undefined;
    const isInModule = isModule(parent);
    if (isInModule && !position.isQuiet) {
      contents.others.push({ path: path ?? "", what: `the settings of the module ${className}` });
    }
    // The children of a module at the root belong in its tensors' names, so they are no groups to select from.
    const group = position.group ?? path ?? (isInModule ? "" : undefined);
    const stateNames = position.stateNames ?? (className === undefined ? undefined : stateNamesOf?.(className));
    for (const child of children) {
      const { key, isNonState = false } = child;
      // The attributes of a state dict itself are only version numbers.
      const isVersionInfo = key === undefined && className === "collections.OrderedDict";
      visit(child.value, {
        path: joinPath(path, key),
        group,
        isNonState: position.isNonState || isNonState ||
          (stateNamesOf !== undefined && isUndeclared(child, stateNames)),
        isQuiet: position.isQuiet || isInModule || isNonState || isVersionInfo,
        stateNames: key === undefined ? stateNames : undefined,
      });
    }
  }

  visit(root, { path: prefix, group: undefined, isNonState: false, isQuiet: false, stateNames: undefined });
}

/** Whether an attribute in a TorchScript archive is neither a parameter, a buffer nor a submodule. */
function isUndeclared({ key, value }: Child, stateNames: ReadonlySet<string> | undefined): boolean {
  if (key === FLAT_WEIGHTS) return true;
  if (key === undefined || stateNames === undefined) return false;
  const isScriptObject = value instanceof PickleCall && value.name.startsWith("__torch__.");
  return !isScriptObject && !stateNames.has(key);
}

function joinPath(path: string | undefined, key: string | undefined): string | undefined {
  if (key === undefined) return path;
  return path === undefined ? key : `${path}.${key}`;
}

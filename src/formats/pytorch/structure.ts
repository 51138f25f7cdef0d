// How the values of a pickle contain each other, and under which names.
import { quote } from "../../format/text.ts";
import { objectsIn } from "../numpy/numpy.ts";
import {
  Dict,
  entriesOf,
  Global,
  lookUp,
  PersistentId,
  PickleCall,
  PickledBytes,
  type PickleValue,
  textOf,
} from "./values.ts";

/** A value inside another. One without a key adds nothing to the path, so its children appear as its parent's. */
export interface Child {
  readonly key: string | undefined;
  readonly value: PickleValue;
  /** Whether it is outside what `state_dict()` would give, so that tensors in it are listed and not converted. */
  readonly isNonState?: boolean;
}

const MODULE_KEYS = ["_parameters", "_buffers", "_modules"];
/** Calls that only put their argument in a container, with that argument's position. */
const CONTAINERS: ReadonlyMap<string, number> = new Map([
  ["builtins.set", 0],
  ["builtins.frozenset", 0],
  ["builtins.list", 0],
  ["builtins.tuple", 0],
  ["builtins.dict", 0],
  ["collections.deque", 0],
  ["collections.Counter", 0],
  ["copyreg._reconstructor", 2],
  ["torch.jit._pickle.restore_type_tag", 0],
  ["torch.jit._pickle.build_tensorlist", 0],
]);

/** Whether `value` is a pickled `torch.nn.Module`. */
export function isModule(value: PickleValue): value is PickleCall {
  return value instanceof PickleCall && MODULE_KEYS.every((key) => lookUp(value.state, key) !== undefined);
}

/** The arguments of `value`, if it calls a function whose effect on them we do not know. */
export function opaqueArguments(value: PickleValue): readonly PickleValue[] {
  const known = !(value instanceof PickleCall) || value.isNew || CONTAINERS.has(value.name) ||
    value.name === "collections.OrderedDict" || objectsIn(value);
  return known ? [] : value.args;
}

function indexed(items: readonly PickleValue[]): Child[] {
  return items.map((value, index) => ({ key: String(index), value }));
}

function keyed(entries: readonly PickleValue[]): Child[] {
  const children: Child[] = [];
  for (let i = 0; i < entries.length; i += 2) {
    const key = keyText(entries[i]);
    // An optimizer's state has tensors as keys.
    if (key === undefined) children.push({ key: `${i / 2} (key)`, value: entries[i], isNonState: true });
    children.push({ key: key ?? String(i / 2), value: entries[i + 1] });
  }
  return children;
}

function scalarText(value: PickleValue): string | undefined {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  return typeof value === "object" ? textOf(value) : String(value);
}

function keyText(key: PickleValue): string | undefined {
  if (!Array.isArray(key)) return scalarText(key);
  const parts = key.length <= 16 ? key.map(scalarText) : [undefined];
  return parts.every((part) => part !== undefined && part.length <= 256) ? parts.join(".") : undefined;
}

/** What `value` contains. */
export function childrenOf(value: PickleValue): Child[] {
  if (Array.isArray(value)) return indexed(value);
  if (value instanceof Dict) return keyed(value.entries);
  if (!(value instanceof PickleCall)) return [];
  const { name, args, state = null, items = [], isNew } = value;
  const objects = objectsIn(value);
  if (objects) return objects.isLone ? [{ key: undefined, value: objects.items[0] }] : indexed(objects.items);
  if (isModule(value)) {
    return keyed(entriesOf(state)!).map((child) =>
      MODULE_KEYS.includes(child.key!) ? { ...child, key: undefined } : { ...child, isNonState: true }
    );
  }
  // A state that is a pair holds the object's `__dict__` and its `__slots__`.
  const isPair = Array.isArray(state) && state.length === 2 &&
    state.every((part) => part === null || part instanceof Dict);
  const inner = [args[CONTAINERS.get(name) ?? -1], ...isPair ? state : [state]];
  return [
    ...keyed(entriesOf(value) ?? []),
    ...indexed([...isNew ? args : [], ...items]),
    ...inner.flatMap((part) => typeof part === "object" && part !== null ? { key: undefined, value: part } : []),
  ];
}

/** A short description of a value that is not a tensor, for the list of what was left out. */
export function describeValue(value: PickleValue): string {
  if (typeof value === "string") return quote(value.length > 60 ? `${value.slice(0, 60)}...` : value);
  if (typeof value !== "object" || value === null) return scalarText(value)!;
  if (Array.isArray(value)) return `a sequence of ${value.length}`;
  if (value instanceof PickledBytes) return `${value.extent.byteLength} bytes`;
  if (value instanceof Dict) return `a dict of ${value.entries.length / 2}`;
  if (value instanceof PersistentId) return "a reference";
  return value instanceof Global ? `the global ${value.name}` : value.name;
}

// What a pickle holds, as inert data. A global is only a name, and a call is only a record of one.
import { bytesOf, type Extent } from "../extent.ts";

/** Lists, tuples and sets are all arrays. */
export type PickleValue =
  | null
  | boolean
  | number
  | bigint
  | string
  | PickleValue[]
  | PickledBytes
  | Dict
  | Global
  | PickleCall
  | PersistentId;

/** Bytes, a Python 2 string, or a long text in UTF-8. They stay in the file until they are needed. */
export class PickledBytes {
  readonly extent: Extent;

  constructor(extent: Extent) {
    this.extent = extent;
  }
}

/** A Python dict. `entries` alternates between keys and values. */
export class Dict {
  readonly entries: PickleValue[];

  constructor(entries: PickleValue[]) {
    this.entries = entries;
  }
}

/** Something that Python would import, such as `torch.FloatStorage`. */
export class Global {
  readonly name: string;

  constructor(name: string) {
    this.name = name;
  }
}

/** A call that Python would make, with what the pickle then does to the result. */
export class PickleCall {
  readonly callee: PickleValue;
  readonly args: readonly PickleValue[];
  // Few calls have these fields, so they are only declared, and take no memory until they are set.
  /** Set if it only allocates an instance of a class, as for a named tuple. */
  declare readonly isNew?: true;
  declare state?: PickleValue;
  declare items?: PickleValue[];
  declare entries?: PickleValue[];

  constructor(callee: PickleValue, args: readonly PickleValue[], isNew: boolean) {
    this.callee = callee;
    this.args = args;
    if (isNew) this.isNew = true;
  }

  /** The name of what is called. */
  get name(): string {
    return nameOf(this.callee) ?? "an unnamed callable";
  }
}

/** A reference to something outside the pickle: for PyTorch, a storage. */
export class PersistentId {
  readonly id: PickleValue;

  constructor(id: PickleValue) {
    this.id = id;
  }
}

const MAX_TEXT_BYTES = 2 ** 20;
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

// A pickle can refer to one large value a million times, so decoded texts and the indexes of dicts are cached.
const texts = new WeakMap<PickledBytes, string>();
const indexes = new WeakMap<Dict | PickleCall, Map<string | undefined, PickleValue>>();

/** The text of a string from Python 2 or 3. */
export function textOf(value: PickleValue | undefined): string | undefined {
  if (!(value instanceof PickledBytes)) return typeof value === "string" ? value : undefined;
  if (!texts.has(value) && value.extent.byteLength <= MAX_TEXT_BYTES) {
    texts.set(value, decoder.decode(bytesOf(value.extent)));
  }
  return texts.get(value);
}

/** The name of a global. PyTorch's legacy format wraps a module's class in a reference that also has its source. */
export function nameOf(value: PickleValue | undefined): string | undefined {
  const named = value instanceof PersistentId && Array.isArray(value.id) ? value.id[1] : value;
  return named instanceof Global ? named.name : undefined;
}

/** The alternating keys and values of a dict, or of an object that is filled like one. */
export function entriesOf(value: PickleValue | undefined): readonly PickleValue[] | undefined {
  if (value instanceof Dict) return value.entries;
  if (!(value instanceof PickleCall)) return undefined;
  if (value.name !== "collections.OrderedDict") return value.entries;
  // Python 2 passes the pairs as an argument.
  const [pairs] = value.args;
  if (!Array.isArray(pairs)) return value.entries ?? [];
  return [
    ...pairs.flatMap((pair) => Array.isArray(pair) ? [pair[0] ?? null, pair[1] ?? null] : [null, pair]),
    ...value.entries ?? [],
  ];
}

/** The value of `key` in a dict. */
export function lookUp(dict: PickleValue | undefined, key: string): PickleValue | undefined {
  if (!(dict instanceof Dict || dict instanceof PickleCall)) return undefined;
  let index = indexes.get(dict);
  if (!index) {
    const entries = dict.entries ?? [];
    index = new Map();
    indexes.set(dict, index);
    for (let i = 0; i < entries.length; i += 2) index.set(textOf(entries[i]), entries[i + 1]);
  }
  return index.get(key);
}

/** An attribute of a pickled object, from its dict or its slots. */
export function attribute(object: PickleValue | undefined, name: string): PickleValue | undefined {
  return object instanceof PickleCall ? attributeIn(object.state, name) : undefined;
}

/** An attribute in the pickled state of an object, which is a dict or a pair of its dict and its slots. */
export function attributeIn(state: PickleValue | undefined, name: string): PickleValue | undefined {
  return Array.isArray(state) ? lookUp(state[0], name) ?? lookUp(state[1], name) : lookUp(state, name);
}

/** The items of a dict as pairs. Empty for any other value. */
export function pairsIn(dict: PickleValue | undefined): [PickleValue, PickleValue][] {
  const entries = entriesOf(dict) ?? [];
  return Array.from({ length: entries.length / 2 }, (_, i) => [entries[2 * i], entries[2 * i + 1]]);
}

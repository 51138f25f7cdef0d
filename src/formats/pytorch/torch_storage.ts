// Where PyTorch's two formats keep the storages that their pickles refer to.
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { toSize } from "../array.ts";
import { type Cursor, type Extent, isListingOnly, partOf } from "../extent.ts";
import { corrupt } from "../faults.ts";
import { previewOf } from "../preview.ts";
import { type PickleUsage, readPickle } from "./pickle.ts";
import type { StateNames } from "./torch_script.ts";
import { TORCH_TYPES, type TorchType } from "./torch_types.ts";
import { nameOf, PersistentId, type PickleValue, textOf } from "./values.ts";

/** The first pickle of the legacy format. */
export const LEGACY_MAGIC = 0x1950a86a20f9469cfc6cn;

/** A PyTorch storage: a flat buffer that one or more tensors are views of. */
export interface TorchStorage {
  readonly extent: Extent;
  readonly type: TorchType;
  readonly bigEndian: boolean;
}

/** A pickle with a way to find its storages. */
export interface PickleDocument {
  readonly root: PickleValue;
  storageOf(reference: PersistentId): TorchStorage;
  /** Set for TorchScript. */
  readonly stateNamesOf?: StateNames;
}

/** Whether `value` refers to a storage. The device that it was saved from does not matter. */
export function isStorage(value: PickleValue | undefined): value is PersistentId & { id: PickleValue[] } {
  return value instanceof PersistentId && Array.isArray(value.id) && textOf(value.id[0]) === "storage";
}

function describe(
  reference: PersistentId,
): { key: string; type: TorchType; count: PickleValue; view: PickleValue | undefined } {
  const [, storageClass, pickledKey, , count, view] = reference.id as PickleValue[];
  const name = nameOf(storageClass) ?? "";
  const type = TORCH_TYPES.get(name);
  const key = typeof pickledKey === "number" ? `${pickledKey}` : textOf(pickledKey);
  if (!type) throw new Fault("unsupported-checkpoint", `it has a storage of the unknown class ${quote(name)}.`);
  if (key === undefined) throw corrupt("a storage has no key");
  return { key, type, count, view };
}

/** A document whose storages `find` gives by their keys. */
export function documentOf(
  root: PickleValue,
  find: (key: string) => Extent | undefined,
  bigEndian = false,
): PickleDocument {
  return {
    root,
    storageOf(reference) {
      const { key, type, view } = describe(reference);
      const whole = find(key);
      if (!whole) throw corrupt(`the storage ${quote(key)} is missing`);
      // Before PyTorch 0.4, a storage could be a view of another.
      const extent = Array.isArray(view)
        ? partOf(whole, toSize(view[1]) * type.elementBytes, toSize(view[2]) * type.elementBytes)
        : whole;
      return { extent, type, bigEndian };
    },
  };
}

/** Reads the legacy format from after its magic number: two more pickles, the object, its keys, and the storages. */
export function readLegacy(cursor: Cursor, usage: PickleUsage): PickleDocument {
  readPickle(cursor, usage);
  readPickle(cursor, usage);
  const { root, references } = readPickle(cursor, usage);
  const keys = readPickle(cursor, usage).root;
  if (!Array.isArray(keys)) throw corrupt("its list of storages is not a list");
  const storages = new Map(references.filter(isStorage).map(describe).map((storage) => [storage.key, storage]));
  const extents = new Map<string, Extent>();
  const isRemote = isListingOnly(cursor.extent) || previewOf(cursor.extent.source);
  for (const key of keys.map((value) => textOf(value) ?? `${typeof value === "number" ? value : ""}`)) {
    const storage = storages.get(key);
    if (!storage) throw corrupt(`nothing refers to the storage ${quote(key)}`);
    // Each storage starts with its element count. In a remote file, reading that would cost a request, so the count in
    // the pickle is used. The format is little-endian on every machine.
    if (isRemote) cursor.skip(8);
    const count = isRemote ? toSize(storage.count) : cursor.u64();
    extents.set(key, cursor.skip(count * storage.type.elementBytes));
  }
  return documentOf(root, (key) => extents.get(key));
}

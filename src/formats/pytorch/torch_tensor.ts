// Interprets the pickled calls with which PyTorch rebuilds a tensor. None of them is executed.
import { FACTS } from "../../format/dtype.ts";
import { quote } from "../../format/text.ts";
import {
  checkBounds,
  type CheckpointTensor,
  toSize,
  toSizes,
  unsupportedDtype,
  type UnsupportedTensor,
} from "../array.ts";
import { Cursor } from "../extent.ts";
import { corrupt } from "../faults.ts";
import { pickledArray, pickledBytes } from "../numpy/numpy.ts";
import type { Unpacker } from "../zip/unpacker.ts";
import { type PickleUsage, readPickle } from "./pickle.ts";
import { isStorage, LEGACY_MAGIC, type PickleDocument, readLegacy, type TorchStorage } from "./torch_storage.ts";
import { TORCH_TYPES } from "./torch_types.ts";
import { attributeIn, lookUp, nameOf, PickleCall, type PickleValue } from "./values.ts";

/** A parsed pickle, with what is needed to locate the data of its tensors. */
export interface PickleContext {
  readonly document: PickleDocument;
  readonly unpacker: Unpacker;
  readonly usage: PickleUsage;
}

const UTILS = "torch._utils._rebuild_";
const PARAMETER = "torch.nn.parameter.Parameter";
const DTENSOR_CLASS = /^torch\.distributed\.[\w.]*DTensor$/;
const FROM_BYTES = "torch.storage._load_from_bytes";
const REFUSED: ReadonlyMap<string, string> = new Map([
  [`${UTILS}sparse_tensor`, "a sparse tensor"],
  [`${UTILS}sparse_csr_tensor`, "a sparse tensor"],
  [`${UTILS}qtensor`, "a quantized tensor"],
  [`${UTILS}nested_tensor`, "a nested tensor"],
  [`${UTILS}meta_tensor_no_storage`, "a meta tensor, which has no data"],
]);
/** Real files wrap a tensor two or three times. The limit stops a cycle of wrappers. */
const MAX_WRAPPERS = 8;

export function unknownWrapper(name: string): UnsupportedTensor {
  return { code: "unsupported-checkpoint", reason: `wrapped by ${quote(name)}, whose meaning is in Python code` };
}

/** The tensor that `value` stands for, or `undefined` if it is something else. Throws a `Fault`. */
export function findTensor(
  value: PickleValue | undefined,
  context: PickleContext,
  depth = 0,
): CheckpointTensor | undefined {
  const storage = storageOf(value, context);
  if (storage) return viewOf(storage, [0, [Math.floor(storage.extent.byteLength / storage.type.elementBytes)], [1]]);
  if (!(value instanceof PickleCall)) return undefined;
  const { name, args, state } = value;
  const inner = (wrapped: PickleValue | undefined): CheckpointTensor =>
    (depth < MAX_WRAPPERS && findTensor(wrapped, context, depth + 1)) || unknownWrapper(name);
  switch (name) {
    case `${UTILS}tensor`:
    case `${UTILS}tensor_v2`:
      return viewOf(storageOf(args[0], context), args.slice(1, 4), { flags: args[6] });
    case `${UTILS}tensor_v3`:
      return viewOf(storageOf(args[0], context), args.slice(1, 4), { typeName: nameOf(args[6]) ?? "", flags: args[7] });
    case `${UTILS}parameter`:
    case `${UTILS}parameter_v2`:
    case `${UTILS}parameter_with_state`:
      return inner(args[0]);
    case PARAMETER:
    case "torch.autograd.variable.Variable":
      return inner(args[0] ?? (Array.isArray(state) ? state[0] : undefined));
    case `${UTILS}device_tensor_from_cpu_tensor`:
    case `${UTILS}device_tensor_from_numpy`:
    case `${UTILS}xla_tensor`: {
      const found = inner(args[0]);
      const finalDtype = TORCH_TYPES.get(nameOf(args[1]) ?? "")?.dtype;
      if (!("extent" in found) || found.dtype === finalDtype) return found;
      return finalDtype === "BF16" && found.dtype === "F32" ? { ...found, finalDtype } : unknownWrapper(name);
    }
    case "torch._tensor._rebuild_from_type":
    case "torch._tensor._rebuild_from_type_v2": {
      const [callee, type, innerArgs] = args;
      const typeName = nameOf(type) ?? name;
      if (DTENSOR_CLASS.test(typeName) && Array.isArray(innerArgs)) {
        const local = inner(attributeIn(args[3], "_local_tensor"));
        const spec = attributeIn(args[3], "_spec") ?? null;
        const reason = "one rank's part of a DTensor";
        return { code: "unsupported-checkpoint", reason, distributed: { local, shape: toSizes(innerArgs[2]), spec } };
      }
      const plain =
        (typeName === "torch.Tensor" || typeName === PARAMETER || typeName === "torch.nn.parameter.Buffer") &&
        Array.isArray(innerArgs);
      return plain ? inner(new PickleCall(callee, innerArgs, false)) : unknownWrapper(typeName);
    }
  }
  if (REFUSED.has(name)) return { code: "unsupported-checkpoint", reason: REFUSED.get(name)! };
  return name.startsWith(UTILS) ? unknownWrapper(name) : pickledArray(value, context.unpacker);
}

/** The Python attributes that were set on a tensor, if `value` is one that has any. */
export function attributesOf({ name, args }: PickleCall): PickleValue | undefined {
  return name === `${UTILS}parameter_with_state` || name.startsWith("torch._tensor._rebuild_from_type")
    ? args[3]
    : undefined;
}

const embedded = new WeakMap<PickleCall, TorchStorage>();

function storageOf(
  value: PickleValue | undefined,
  { document, unpacker, usage }: PickleContext,
): TorchStorage | undefined {
  if (isStorage(value)) return document.storageOf(value);
  if (!(value instanceof PickleCall) || value.name !== FROM_BYTES) return undefined;
  if (embedded.has(value)) return embedded.get(value);
  // A plain pickle of a tensor holds its storage as a whole legacy file.
  const cursor = new Cursor(pickledBytes(value.args[0], unpacker));
  const nested = readPickle(cursor, usage).root === LEGACY_MAGIC ? readLegacy(cursor, usage) : undefined;
  if (!isStorage(nested?.root)) throw corrupt("an embedded storage is not one");
  const storage = nested.storageOf(nested.root);
  embedded.set(value, storage);
  return storage;
}

function viewOf(
  storage: TorchStorage | undefined,
  [offset, shape, strides]: readonly PickleValue[],
  extra: { typeName?: string; flags?: PickleValue } = {},
): CheckpointTensor {
  if (!storage) throw corrupt("a tensor has no storage");
  const { typeName, flags } = extra;
  const type = typeName === undefined ? storage.type : TORCH_TYPES.get(typeName);
  if (!type?.dtype) return unsupportedDtype(type?.name ?? quote(typeName!));
  const { dtype } = type;
  const negated = Boolean(lookUp(flags, "neg"));
  const sizes = toSizes(shape);
  if (negated && (FACTS[dtype].minifloat || dtype === "BOOL")) {
    return { code: "unsupported-checkpoint", reason: `a negated view of ${dtype}` };
  }
  return checkBounds({
    extent: storage.extent,
    dtype,
    shape: sizes,
    strides: toSizes(strides),
    offset: toSize(offset),
    bigEndian: storage.bigEndian,
    negated,
    conjugated: dtype === "C64" && Boolean(lookUp(flags, "conj")),
  });
}

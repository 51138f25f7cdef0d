// What PyTorch 2.13's `torch.load(weights_only=True)` accepts without further allow-listing.
import type { LoaderNeed } from "../format.ts";
import type { PickleUsage } from "./pickle.ts";
import { TORCH_TYPES } from "./torch_types.ts";

const OPCODES = "\x80c\x81Rbaesu(t\x85\x86\x87N\x89\x88)]}\x8fJKMGXUQhjqr\x8a";
const REBUILDERS = [
  "parameter",
  "parameter_with_state",
  "qtensor",
  "tensor",
  "tensor_v2",
  "tensor_v3",
  "sparse_tensor",
  "meta_tensor_no_storage",
  "nested_tensor",
  "wrapper_subclass",
  "device_tensor_from_numpy",
  "device_tensor_from_cpu_tensor",
];
const TENSOR_KINDS = ["BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"];

/** The globals that it accepts. */
export const GLOBALS: ReadonlySet<string> = new Set([
  "collections.OrderedDict",
  "collections.Counter",
  "_codecs.encode",
  "builtins.bytearray",
  "builtins.set",
  "builtins.complex",
  "torch.nn.parameter.Parameter",
  "torch.serialization._get_layout",
  "torch.Size",
  "torch.Tensor",
  "torch.device",
  "torch.complex32",
  "torch._tensor._rebuild_from_type_v2",
  ...["tensor_affine", "tensor_symmetric", "channel_affine", "channel_symmetric", "channel_affine_float_qparams"]
    .map((scheme) => `torch.per_${scheme}`),
  ...REBUILDERS.map((name) => `torch._utils._rebuild_${name}`),
  "torch.storage.TypedStorage",
  ...TORCH_TYPES.keys().filter((name) => !/^torch\.(UntypedStorage|cuda\.Q)/.test(name)),
  ...["torch", "torch.cuda"].flatMap((module) => [
    `${module}.BoolTensor`,
    ...TENSOR_KINDS.flatMap((kind) => [`${module}.${kind}Tensor`, `${module}.sparse.${kind}Tensor`]),
  ]),
  ...["16", "8", "1x8", "2x4", "4x2"].map((width) => `torch.bits${width}`),
  ...[1, 2, 3, 4, 5, 6, 7].flatMap((bits) => [`torch.int${bits}`, `torch.uint${bits}`]),
]);

/** The globals of a file that are outside that scope. */
export function globalsBeyond({ globals }: PickleUsage): string[] {
  return [...globals].filter((name) => !GLOBALS.has(name)).sort();
}

/** Whether a file uses only opcodes that the restricted loader knows. Those of protocol 4 are not among them. */
function hasPlainOpcodes({ opcodes }: PickleUsage): boolean {
  return opcodes.every((used, byte) => !used || OPCODES.includes(String.fromCharCode(byte)));
}

/** What a loader must do with a file of `torch.save` whose pickles have this `usage`. */
export function needOfTorch(usage: PickleUsage): LoaderNeed {
  if (globalsBeyond(usage).length > 0) {
    return { need: "pickle", detail: "a PyTorch checkpoint that names globals beyond weights_only" };
  }
  if (!hasPlainOpcodes(usage)) {
    return { need: "pickle", detail: "a PyTorch checkpoint with opcodes that weights_only does not know" };
  }
  return { need: "weights-only", detail: "a PyTorch checkpoint within the scope of weights_only=True" };
}

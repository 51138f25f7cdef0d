import { chooseModel, isFolder, visibleNames } from "../io/files/folder.ts";
import { within } from "../io/files/paths.ts";
import { exists } from "../io/files/system_error.ts";
import { explain, TensorfileError } from "../format/errors.ts";
import { INDEX_SUFFIX, modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { partOfCheckpoint } from "../readers/checkpoint/faults.ts";

/** What transformers, diffusers and PEFT call their pickles. */
const USUAL_PICKLES = ["pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"];
const CHECKPOINT_NAME = /\.(bin|pt|pth|ckpt|pkl|npy|npz)(\.index\.json)?$/;

/** The checkpoint or index that `path` stands for. In a folder without one, that is its safetensors model. */
export function chooseCheckpoint(path: string): string {
  if (!isFolder(path)) return path;
  checkNotDistributed(path);
  const usual = USUAL_PICKLES.flatMap((name) =>
    [name, name + INDEX_SUFFIX].find((file) => exists(within(path, file))) ?? []
  );
  const names = usual.length > 0
    ? usual
    : visibleNames(path).filter((name) =>
      CHECKPOINT_NAME.test(name) && !modelOfShard(name) && name !== "training_args.bin"
    );
  if (names.length <= 1) return names.length === 1 ? within(path, names[0]) : chooseModel(path);
  throw new TensorfileError(
    "ambiguous-folder",
    `Cannot open ${quote(path)}: choose one of its checkpoints: ${quoteSome(names, 40)}.`,
  );
}

/** Such a folder may hold a whole model too, which is then taken. */
function checkNotDistributed(folder: string): void {
  const names = visibleNames(folder);
  if (names.some((name) => /^(?:pytorch_|adapter_|diffusion_pytorch_)?model\.(?:bin|safetensors)/.test(name))) return;
  const isZero = names.some((name) => name.endsWith("_optim_states.pt")) ||
    (names.includes("latest") && names.some((name) => /^global_step\d+$/.test(name)));
  const kind = isZero ? "ZeRO" : names.some((name) => name.endsWith(".distcp")) ? "DCP" : undefined;
  if (kind) {
    throw explain(`open ${quote(folder)}`, partOfCheckpoint(`a distributed checkpoint (${kind}) in many parts`, kind));
  }
}

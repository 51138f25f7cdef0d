import { explain } from "../format/errors.ts";
import { isFolder, visibleNames } from "../io/files/folder.ts";
import { within } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { chooseAmong, chooseModel } from "../model/folder.ts";
import { runSync } from "../model/place.ts";
import { partOfCheckpoint } from "../readers/checkpoint/faults.ts";

/** What transformers, diffusers and PEFT call their pickles. */
const USUAL_PICKLES = ["pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"];
const CHECKPOINT_NAME = /\.(bin|pt|pth|ckpt|pkl|npy|npz)(\.index\.json)?$/;

/** The checkpoint or index that `path` stands for. In a folder without one, that is its safetensors model. */
export function chooseCheckpoint(path: string): string {
  if (!isFolder(path)) return path;
  checkNotDistributed(path);
  const names = visibleNames(path).filter((name) => CHECKPOINT_NAME.test(name) && name !== "training_args.bin");
  const chosen = chooseAmong(path, names, USUAL_PICKLES);
  return chosen === undefined ? runSync(chooseModel(diskPlace(), path)) : within(path, chosen);
}

/** Such a folder may hold a whole model too, which is then taken. */
function checkNotDistributed(folder: string): void {
  const names = visibleNames(folder);
  if (names.some((name) => /^(?:pytorch_|adapter_|diffusion_pytorch_)?model\.(?:bin|safetensors)/.test(name))) return;
  const isZero = names.some((name) => name.endsWith("_optim_states.pt")) ||
    (names.includes("latest") && names.some((name) => /^global_step\d+$/.test(name)));
  const kind = isZero ? "ZeRO" : names.some((name) => name.endsWith(".distcp")) ? "DCP" : undefined;
  if (kind) {
    throw explain("open", partOfCheckpoint(`a distributed checkpoint (${kind}) in many parts`, kind), folder);
  }
}

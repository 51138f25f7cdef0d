// Which of a folder's other files belong with its weights. The rule needs only names and sizes, so it serves a download
// too.

import { posix } from "node:path";
import type { Awaitable } from "../../engine/steps.ts";
import { isChecksumList, isTrainingState, isWeightsName } from "../../format/file_kinds.ts";
import { membersOf } from "../../format/json.ts";
import { isIndexPath, modelOfIndex, modelOfShard } from "../../format/shard_index.ts";
import { nameChecker } from "../../io/files/file_names.ts";
import type { FolderFile, LeftBehind } from "../../model/home.ts";

/** What is known of the weights that the files are to go with. */
export interface WeightsSummary {
  /** Their own files. */
  readonly own: ReadonlySet<string>;
  /** The folders that they are in: `""` for the top, or those of a pipeline's components. */
  readonly folders: readonly string[];
  byteLength(): Awaitable<number>;
  /** Folders whose weights are other parts of the model, as sentence-transformers lists them. */
  readonly modules: readonly string[];
  /** Whether the files stay as they are, so that their signatures still hold. */
  readonly isCopy?: boolean;
}

const OTHER_FORMAT = "the weights in another format or variant";
const TRAINING = "the state of a training run";
const WEIGHTS_STEM =
  /^(?:(?:pytorch_|diffusion_pytorch_|adapter_|tf_|flax_|diffusion_flax_|rust_|openvino_)model|model|consolidated)(?:[._-]|$)/;
/** No loader of safetensors reads these. */
const EXPORT_NAME =
  /\.(?:gguf|ggml|onnx(?:[._]data(?:_\d+)?)?|ort|tflite|mlmodel|pte|engine|h5|msgpack|ot|pb)$|^openvino_.*\.xml$/i;
const EXPORT_FOLDER = /^(?:onnx|openvino|coreml|gguf|metal|original)$|\.mlpackage$/i;
const TRAINING_FOLDER = /^(?:checkpoint-\d+|global_step_?\d+|pytorch_model_fsdp_\d+|optimizer_\d+|runs|wandb|logs)$/;
const SIGNATURE_NAME = /\.(?:sig|asc|sigstore(?:\.json)?)$/i;
const SECRET_NAME = /\.(?:key|pem|p12|pfx)$|^id_(?:rsa|ecdsa|ed25519)$/i;
/** Further weights go along if they are below this share of the model's size. An 8-bit copy of it has a quarter or more. */
const MAX_SHARE_OF_EXTRA = 1 / 8;

/** Sorts `files`. Hidden ones and the weights' own are in neither list. */
export async function sortCompanions<File extends FolderFile>(
  files: readonly File[],
  weights: WeightsSummary,
): Promise<{ taken: File[]; left: LeftBehind[] }> {
  const taken: File[] = [];
  const left = new Map<string, string>();
  const whyUnfit = nameChecker();
  for (const name of weights.own) whyUnfit(name);
  for (const file of files) {
    const steps = file.name.split("/");
    if (weights.own.has(file.name) || steps.some((step) => step.startsWith(".") || step === "__pycache__")) continue;
    const depth = weights.folders.includes(steps[0])
      ? -1
      : steps.slice(0, -1).findIndex((step) => reasonOfFolder(step));
    const reason = depth >= 0 ? reasonOfFolder(steps[depth]) : await reasonOfFile(file, weights) ?? whyUnfit(file.name);
    // A folder is reported as a whole, unless the model's own files are in it.
    const folder = `${steps.slice(0, depth + 1).join("/")}/`;
    const isWholeFolder = depth >= 0 && !weights.own.values().some((name) => name.startsWith(folder));
    if (reason) left.set(isWholeFolder ? folder : file.name, reason);
    else taken.push(file);
  }
  return { taken, left: Array.from(left, ([name, reason]) => ({ name, reason })) };
}

function reasonOfFolder(name: string): string | undefined {
  if (EXPORT_FOLDER.test(name)) return OTHER_FORMAT;
  return TRAINING_FOLDER.test(name) ? TRAINING : undefined;
}

async function reasonOfFile(
  file: FolderFile,
  { folders, modules, byteLength, isCopy }: WeightsSummary,
): Promise<string | undefined> {
  const last = posix.basename(file.name);
  const folder = folderOf(file.name);
  if (isTrainingState(last) || /_model_states\.pt$|rank_?\d+\.pt$|^shard-\d+-model-/.test(last)) return TRAINING;
  if (!isCopy && (SIGNATURE_NAME.test(last) || isChecksumList(last))) {
    return "a signature or checksums that no longer hold";
  }
  if (!isCopy && SECRET_NAME.test(last)) return "perhaps a private key";
  if (EXPORT_NAME.test(last)) return OTHER_FORMAT;
  if (!isWeightsName(last.replace(/\.index(?:\.[^.]+)?\.json$/, "")) && !modelOfIndex(last)) return undefined;
  const isBeside = folder === "" || folders.includes(folder);
  if (isBeside && WEIGHTS_STEM.test(last)) return OTHER_FORMAT;
  if (modules.includes(folder) && !isBeside) return undefined;
  const isSmall = !isIndexPath(last) && !modelOfShard(last) &&
    await file.byteLength() < MAX_SHARE_OF_EXTRA * await byteLength();
  return isSmall ? undefined : "other weights";
}

/** The file in which sentence-transformers lists the parts of a model. */
export const MODULES_NAME = "modules.json";

/** The folders that such a file names. */
export function modulesIn(text: string): string[] {
  return Array.from(membersOf(text).values(), (module) => String(membersOf(module).get("path")));
}

/** The folder of a file's name, which is empty at the top. */
export function folderOf(name: string): string {
  return name.slice(0, Math.max(0, name.lastIndexOf("/")));
}

// Opening a model on a runtime that has a disk.
import { redactUrls } from "../format/text.ts";
import { FORMATS } from "../formats/table.ts";
import { isFolder } from "../io/files/folder.ts";
import { toPath } from "../io/files/paths.ts";
import { exists } from "../io/files/system_error.ts";
import { openOnDisk } from "./disk.ts";
import { isOnWeb } from "./home/beside.ts";
import {
  type AddressOpener,
  type InputRequest,
  type ModelInput,
  type OpenModelOptions,
  openModelWith,
} from "./open_model.ts";
import { AnyModel } from "./summary.ts";

/** Whether an input is on the web. */
export function isUrl(input: string): boolean {
  return isOnWeb(input) || (/^(hf|huggingface)\.co\//.test(input) && !exists(input.split("/")[0]));
}

/** An input as it may be shown: a URL loses its query and its password. */
export function labelOf(input: string): string {
  return isUrl(input) ? redactUrls(input.replace(/[?#].*/s, "")) : input;
}

/**
 * Opens whatever the commands take: safetensors, any checkpoint that `convert` reads, or a diffusers pipeline, by a path
 * or a URL, or from blobs. A pipeline's tensors have their component before the name, as in `unet/conv_in.weight`.
 *
 * ```ts
 * using model = await openModel("last.ckpt", { select: "state_dict" });
 * console.log(model.summary.format, [...model.keys()]);
 * ```
 */
export function openModel(input: ModelInput, options: OpenModelOptions = {}): Promise<AnyModel> {
  return openModelWith(openAddress, input, options);
}

/** Opens the input of a command. Its CRCs are left to the job, which knows the tensors that it reads. */
export async function openInput(input: string, request: InputRequest = {}): Promise<AnyModel> {
  return new AnyModel(await openAddress(input, { formats: FORMATS, ...request }));
}

const openAddress: AddressOpener = async (address, request) => {
  const input = address instanceof URL && address.protocol !== "file:" ? address.href : toPath(address);
  if (!isUrl(input)) return openOnDisk(input, request);
  // What only a URL needs is loaded only for one.
  return await (await import("./web_with_disk.ts")).openUrl(input, request);
};

/** Whether an input is a file or a folder. The files of a folder on a plain web server cannot be listed. */
export async function kindOfInput(input: string): Promise<"file" | "folder" | "unlisted folder"> {
  if (!isUrl(input)) return isFolder(input) ? "folder" : "file";
  const { namesFile, siteOf } = await import("../io/web/address.ts");
  const site = siteOf(input, {});
  if (namesFile(site)) return "file";
  if (!site.list) return "unlisted folder";
  return (await site.list()).includes(site.path) ? "file" : "folder";
}

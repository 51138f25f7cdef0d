// Opening a model on a runtime that has a disk.
import { redactUrls } from "../format/text.ts";
import { FORMATS } from "../formats/table.ts";
import { isFolder } from "../io/files/folder.ts";
import { toPath } from "../io/files/paths.ts";
import { codeOf, exists } from "../io/files/system_error.ts";
import { cachedCommit, cachedPath } from "../io/hub/cache.ts";
import { CopyingPlace } from "../io/hub/copying_place.ts";
import { namesFile, siteOf } from "../io/web/address.ts";
import { openOnDisk } from "./disk.ts";
import { isOnWeb } from "./home/beside.ts";
import {
  type AddressOpener,
  type InputRequest,
  type ModelInput,
  type OpenModelOptions,
  openModelWith,
  siteOptionsOf,
} from "./open_model.ts";
import { AnyModel, withNotes } from "./summary.ts";
import { openOnSite } from "./web.ts";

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
  const webOptions = siteOptionsOf(request);
  const site = siteOf(input, webOptions);
  try {
    return await openOnSite(new CopyingPlace(site, { isListingOnly: false, ...request, webOptions }), request);
  } catch (error) {
    const onHub = site.hub?.address;
    const cached = onHub && cachedPath(onHub, cachedCommit(onHub), onHub.path);
    if (!cached || codeOf(error) !== "network-error") throw error;
    const opened = await Promise.try(() => openOnDisk(cached, request)).catch(() => Promise.reject(error));
    return withNotes(opened, ["The Hub could not be reached, so this is the cached copy, which may be out of date."]);
  }
};

/** Whether an input is a file or a folder. The files of a folder on a plain web server cannot be listed. */
export async function kindOfInput(input: string): Promise<"file" | "folder" | "unlisted folder"> {
  if (!isUrl(input)) return isFolder(input) ? "folder" : "file";
  const site = siteOf(input, {});
  if (namesFile(site)) return "file";
  if (!site.list) return "unlisted folder";
  return (await site.list()).includes(site.path) ? "file" : "folder";
}

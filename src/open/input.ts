// Inputs as the command line takes them. What only a URL needs is loaded only for one.
import { JOB_OPTIONS, type JobOptions } from "../engine/job_options.ts";
import { readHeader } from "../format/header_reader.ts";
import { checkOptions } from "../format/options.ts";
import { redactUrls } from "../format/text.ts";
import { isFolder } from "../io/files/folder.ts";
import { toPath } from "../io/files/paths.ts";
import { codeOf, exists } from "../io/files/system_error.ts";
import { checkCrcs } from "../model/checks.ts";
import { isOnWeb } from "./home/beside.ts";
import type { NamingOptions } from "./naming.ts";
import { openCatalog, type OpenOptions } from "./open.ts";
import type { WebOptions } from "./open_web.ts";
import { AnyModel, checkSelectApplies, plainlyOpened } from "./summary.ts";

export type { AnyModel };

/** Whether an input is on the web. */
export function isUrl(input: string): boolean {
  return isOnWeb(input) || (/^(hf|huggingface)\.co\//.test(input) && !exists(input.split("/")[0]));
}

/** An input as it may be shown: a URL loses its query and its password. */
export function labelOf(input: string): string {
  return isUrl(input) ? redactUrls(input.replace(/[?#].*/s, "")) : input;
}

/** Options of {@linkcode openModel}. */
export interface OpenModelOptions extends NamingOptions, JobOptions, Pick<OpenOptions, "variant"> {}

/**
 * Opens whatever the commands take: safetensors, any checkpoint that `convert` reads, or a diffusers pipeline, by a path
 * or a URL. A pipeline's tensors have their component before the name, as in `unet/conv_in.weight`.
 *
 * ```ts
 * using model = await openModel("last.ckpt", { select: "state_dict" });
 * console.log(model.summary.format, [...model.keys()]);
 * ```
 */
export async function openModel(input: string | URL, options: OpenModelOptions = {}): Promise<AnyModel> {
  checkOptions("openModel()", options, {
    select: true,
    skipUnsupported: true,
    dequantize: true,
    variant: true,
    ranks: true,
    ...JOB_OPTIONS,
  });
  const model = await openInput(
    input instanceof URL && input.protocol !== "file:" ? input.href : toPath(input),
    options,
  );
  try {
    checkSelectApplies(options.select, [model]);
    await checkCrcs(model, options.signal);
    return model;
  } catch (error) {
    model.close();
    throw error;
  }
}

/** The inside of `openModel`, which leaves the CRCs to the caller. The other readers are loaded only if they are needed. */
export async function openInput(input: string, given: WebOptions = {}): Promise<AnyModel> {
  const options = { isWhole: true, ...given };
  if (isUrl(input)) return new AnyModel(await (await import("./open_web.ts")).openOnWeb(input, options));
  try {
    if (!options.prefersCheckpoint && !isFolder(input)) {
      return new AnyModel(plainlyOpened(openCatalog(input, options, readHeader)));
    }
  } catch (error) {
    if (options.isStrict || codeOf(error) !== "not-safetensors") throw error;
  }
  return new AnyModel((await import("./open_any.ts")).openOnDisk(input, options));
}

/** Whether an input is a file or a folder. The files of a folder on a plain web server cannot be listed. */
export async function kindOfInput(input: string): Promise<"file" | "folder" | "unlisted folder"> {
  if (!isUrl(input)) return isFolder(input) ? "folder" : "file";
  const { namesFile, siteOf } = await import("../io/web/address.ts");
  const site = siteOf(input, {});
  if (namesFile(site)) return "file";
  if (!site.list) return "unlisted folder";
  return (await site.list()).includes(site.path) ? "file" : "folder";
}

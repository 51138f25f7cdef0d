// Inputs as the command line takes them. What only a URL needs is loaded only for one.
import { JOB_OPTIONS } from "../engine/job_options.ts";
import { checkOptions } from "../format/options.ts";
import { redactUrls } from "../format/text.ts";
import { isFolder } from "../io/files/folder.ts";
import { open } from "../io/files/open.ts";
import { exists } from "../io/files/system_error.ts";
import type { ModelSource } from "../model/model_source.ts";
import type { Download, DownloadOptions } from "./download.ts";

/** Whether an input is on the web. */
export function isUrl(input: string): boolean {
  return /^(https?|hf):\/\//i.test(input) || (/^(hf|huggingface)\.co\//.test(input) && !exists(input.split("/")[0]));
}

/** An input as it may be shown: a URL loses its query and its password. */
export function labelOf(input: string): string {
  return isUrl(input) ? redactUrls(input.replace(/[?#].*/s, "")) : input;
}

/** Opens a path as `open` does, or a URL as `openRemote` does. */
export async function openInput(
  input: string,
  options: { signal?: AbortSignal } = {},
): Promise<ModelSource & Disposable> {
  checkOptions("openInput()", options, { signal: true });
  if (!isUrl(input)) return open(input);
  const { openRemote } = await import("../io/web/open.ts");
  return Object.assign(await openRemote(input, { signal: options.signal }), { [Symbol.dispose]() {} });
}

/** Whether an input is a file or a folder. The files of a folder on a plain web server cannot be listed. */
export async function kindOfInput(input: string): Promise<"file" | "folder" | "unlisted folder"> {
  if (!isUrl(input)) return isFolder(input) ? "folder" : "file";
  const { namesFile, siteOf } = await import("../io/web/address.ts"), site = siteOf(input, {});
  if (namesFile(site)) return "file";
  if (!site.list) return "unlisted folder";
  return (await site.list()).includes(site.path) ? "file" : "folder";
}

/** Downloads a file, an index with its shards, or a folder on the Hub, to a temporary folder. */
export async function download(url: string, options: DownloadOptions): Promise<Download> {
  checkOptions("download()", options, { ...JOB_OPTIONS, wanted: true });
  return await (await import("./download.ts")).downloadFiles(url, options);
}

// Inputs as the command line takes them. What only a URL needs is loaded only for one.
import { bundlePathOf, isFolder } from "../files/folder.ts";
import { open } from "../files/open.ts";
import { exists } from "../files/system_error.ts";
import { redactUrls } from "../format/text.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { isSigned } from "../model/stale.ts";
import type { Download, DownloadOptions } from "./download.ts";

/** Whether an input is on the web. */
export function isUrl(input: string): boolean {
  return /^(https?|hf):\/\//i.test(input);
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
  if (!isUrl(input)) return open(input);
  const { openRemote } = await import("../remote/mod.ts");
  return Object.assign(await openRemote(input, { signal: options.signal }), { [Symbol.dispose]() {} });
}

/** Whether a local input is to be verified by `model.sig`: a folder with one, or an unsigned file beside one. */
export function hasDetachedSignature(input: string): boolean {
  if (isUrl(input) || !exists(bundlePathOf(input))) return false;
  if (isFolder(input)) return true;
  using model = open(input);
  return !contentsOf(model).catalog.stores.some(({ header }) => isSigned(header.metadata));
}

/** Downloads a file, an index with its shards, or a folder on the Hub, to a temporary folder. */
export async function download(url: string, options: DownloadOptions): Promise<Download> {
  return await (await import("./download.ts")).downloadFiles(url, options);
}

// The layout of huggingface_hub's cache. Browsers load this module too, so it reaches the disk only when it is called.

import { isAllowed, nodeProcess } from "../../../ffi/runtime.ts";
import { explain, Fault } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { type HubAddress, parseHubAddress } from "./address.ts";
import { hubCacheFolder, textIfThere } from "./settings.ts";

/** The name of a commit. */
export const COMMIT: RegExp = /^[0-9a-f]{40}$/;

const READ_BYTES = 2 ** 20;

const fs = (): typeof import("node:fs") => nodeProcess()!.getBuiltinModule("node:fs");

/** The folder that the cache has, or would have, for a repository. `undefined` if there is none that may be read. */
export function repositoryFolder({ kind, repository }: HubAddress): string | undefined {
  const root = hubCacheFolder();
  const folder = root && `${root}/${`${kind || "models/"}${repository}`.replaceAll("/", "--")}`;
  return folder && isAllowed({ name: "read", path: folder }) ? folder : undefined;
}

/** The commit that the address's revision stood for when it was last downloaded. */
export function cachedCommit(address: HubAddress): string | undefined {
  const { revision = "main" } = address;
  const folder = repositoryFolder(address);
  if (COMMIT.test(revision)) return revision;
  const commit = folder && staysInside(revision) ? textIfThere(`${folder}/refs/${revision}`)?.trim() : undefined;
  return COMMIT.exec(commit ?? "")?.[0];
}

/** Where a commit's file or folder is in the cache, if it is there. */
export function cachedPath(address: HubAddress, commit: string | undefined, path: string): string | undefined {
  const folder = commit && repositoryFolder(address);
  const full = `${folder}/snapshots/${commit}${path && `/${path}`}`;
  if (!folder || !fs().existsSync(full)) return undefined;
  return nodeProcess()!.platform === "win32" ? full.replaceAll("/", "\\") : full;
}

/** The paths of the files that the cache has of a commit. */
export function cachedFiles(address: HubAddress, commit: string | undefined): string[] {
  const snapshot = cachedPath(address, commit, "");
  // On Windows, Bun's own recursive listing passes over folders that start with a dot.
  const below = (prefix: string): string[] =>
    fs().readdirSync(`${snapshot}/${prefix}`, { withFileTypes: true }).flatMap((entry) =>
      entry.isDirectory() ? below(`${prefix}${entry.name}/`) : prefix + entry.name
    );
  const isFile = (path: string): unknown => fs().statSync(`${snapshot}/${path}`, { throwIfNoEntry: false })?.isFile();
  return snapshot ? below("").filter(isFile).sort() : [];
}

/** A range of a cached file, which may end early, with the size of the whole. */
export function streamCached(
  path: string,
  start: number,
  end: number,
): { stream: ReadableStream<Uint8Array>; byteLength: number } {
  const { size } = fs().statSync(path);
  const stream = new ReadableStream<Uint8Array>({
    async pull(controller) {
      if (start >= Math.min(end, size)) return controller.close();
      await using file = await fs().promises.open(path);
      const bytes = new Uint8Array(Math.min(READ_BYTES, end - start, size - start));
      const { bytesRead } = await file.read(bytes, 0, bytes.length, start);
      start = bytesRead > 0 ? start + bytesRead : end;
      controller.enqueue(bytes.subarray(0, bytesRead));
    },
  }, { highWaterMark: 0 });
  return { stream, byteLength: size };
}

/** The path in the cache of what an `hf://` address names. Any other path stays as it is. */
export function resolveCached(path: string): string {
  if (!path.startsWith("hf://")) return path;
  const address = parseHubAddress(path, "")!;
  const cached = cachedPath(address, cachedCommit(address), address.path);
  if (cached !== undefined) return cached;
  throw explain(
    "open",
    new Fault("file-not-found", "it is not in the Hub's cache. Download it, or use openRemote."),
    path,
  );
}

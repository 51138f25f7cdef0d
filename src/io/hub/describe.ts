// What the Hub says of a file before it is fetched.
import { createHash } from "node:crypto";
import { createReadStream, statSync } from "node:fs";
import { readlink } from "node:fs/promises";
import { asTransient, backOff, badAnswer, failureOf, notCached, silence } from "../web/failures.ts";
import { RemoteFile } from "../web/remote_file.ts";
import type { Site } from "../web/site.ts";

/** One file of a commit. */
export interface HubFile {
  readonly byteLength: number;
  /** In hex: the SHA-256 of a large file, and Git's SHA-1 of the blob for any other. */
  readonly hash: string;
  /** Ready to be fetched, without asking the Hub again. */
  readonly remote: RemoteFile;
}

/** Asks for the size and the hash of the file at `path`. */
export async function describeHubFile(site: Site, path: string, signal?: AbortSignal): Promise<HubFile> {
  const { client, hub } = site;
  const name = site.nameOf(path);
  if (hub?.isOffline) return await describeCached(site, path, signal);
  for (let failures = 1;; failures++) {
    const stall = new AbortController();
    const timer = setTimeout(() => stall.abort(silence(client.stallMs)), client.stallMs);
    try {
      const asking = { name, signal: AbortSignal.any([stall.signal, signal ?? stall.signal]) };
      const { response, url, trail } = await client.locate(site.urlOf(path), asking);
      if (response.status >= 400) throw failureOf(response, { name, hub });
      const header = (linked: string, own: string): string =>
        trail.map((headers) => headers.get(linked)).findLast(Boolean) ??
          (response.ok && response.headers.get(own) || "");
      const hash = /^(?:W\/)?"?([0-9a-f]{64}|[0-9a-f]{40})"?$/.exec(header("x-linked-etag", "etag"))?.[1];
      const size = /^\d{1,15}$/.exec(header("x-linked-size", "content-length"))?.[0];
      if (!hash || !size) throw badAnswer(name, "the server does not give its size and its hash, as the Hub does");
      const remote = new RemoteFile(site, path);
      remote.locatedAt(url);
      remote.byteLength = Number(size);
      return { byteLength: remote.byteLength, hash, remote };
    } catch (error) {
      await backOff(asTransient(error, name), { failures, retries: client.retries, name, signal });
    } finally {
      clearTimeout(timer);
    }
  }
}

/** In the cache, a file is a link to a blob that is named by its hash. Where there are no links, it must be read. */
async function describeCached(site: Site, path: string, signal: AbortSignal | undefined): Promise<HubFile> {
  const cached = site.hub!.cached(path);
  const remote = new RemoteFile(site, path);
  if (!cached) throw notCached(remote.name);
  const hash = /[0-9a-f]{40,64}$/.exec(await readlink(cached).catch(() => ""))?.[0] ?? await sha256Of(cached, signal);
  remote.byteLength = statSync(cached).size;
  return { byteLength: remote.byteLength, hash, remote };
}

async function sha256Of(path: string, signal: AbortSignal | undefined): Promise<string> {
  const hash = createHash("sha256");
  for await (const piece of createReadStream(path)) {
    signal?.throwIfAborted();
    hash.update(piece);
  }
  return hash.digest("hex");
}

/** The size of the file at `path`, from the cache if it is there. */
export async function sizeOnHub(site: Site, path: string, signal?: AbortSignal): Promise<number> {
  const cached = site.hub?.cached(path);
  return cached ? statSync(cached).size : (await describeHubFile(site, path, signal)).byteLength;
}

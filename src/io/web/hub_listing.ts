// The list of a repository's files, from the Hub's API.
import { staysInside } from "../../format/shard_index.ts";
import { COMMIT } from "../hub/cache.ts";
import { badAnswer, RemoteError } from "./failures.ts";
import { RemoteFile } from "./remote_file.ts";
import type { Site } from "./site.ts";
import { readSmallFile } from "./small_file.ts";

/** All pages together may have this many bytes. A page of 1,000 files has about 300 KB. */
const MAX_LISTING_BYTES = 2 ** 28;
const MAX_PAGES = 10_000;
const NEXT_LINK = /<([^>]*)>[^,]*;\s*rel="?next\b/i;

/** What the Hub says of a revision. */
export interface RevisionInfo {
  readonly commit: string | undefined;
  /** The paths of its files, which the Hub cuts short for a large repository. */
  readonly siblings: string[] | undefined;
}

/** Asks for `/revision`, which is at `url`. */
export async function fetchRevision(site: Site, url: URL, signal?: AbortSignal): Promise<RevisionInfo> {
  const { json } = await fetchJson(site, url, signal);
  const { sha, siblings } = Object(json);
  return {
    commit: COMMIT.exec(sha)?.[0],
    siblings: Array.isArray(siblings) ? pathsOf(site, siblings, "rfilename") : undefined,
  };
}

/**
 * The paths on all pages of `/tree`, whose first is at `first`. Gives `undefined` if the server is a mirror without
 * that.
 */
export async function fetchTree(site: Site, first: URL, signal?: AbortSignal): Promise<string[] | undefined> {
  const paths = new Set<string>();
  const asked = new Set<string>();
  let byteLength = 0;
  let url: URL | undefined = first;
  while (url) {
    const isFirst = asked.size === 0;
    if (asked.has(url.href) || asked.size === MAX_PAGES || byteLength > MAX_LISTING_BYTES) {
      throw badAnswer(site.nameOf(""), "the server's list of files does not end");
    }
    asked.add(url.href);
    const page: JsonPage | undefined = await fetchJson(site, url, signal).catch((error) =>
      isFirst && error instanceof RemoteError && error.code !== "network-error" ? undefined : Promise.reject(error)
    );
    if (!Array.isArray(page?.json)) {
      if (isFirst) return undefined;
      throw unreadableListing(site);
    }
    for (const path of pathsOf(site, page.json.filter((entry) => entry?.type !== "directory"), "path")) paths.add(path);
    byteLength += page.byteLength;
    url = nextPageOf(page, url);
  }
  return [...paths];
}

/** The error for a list of files that is not what the Hub sends. */
export function unreadableListing(site: Site): RemoteError {
  return badAnswer(site.nameOf(""), "the server's list of files cannot be read");
}

interface JsonPage {
  /** `undefined` if it is no JSON. */
  readonly json: unknown;
  readonly byteLength: number;
  readonly link: string;
}

async function fetchJson(site: Site, url: URL, signal: AbortSignal | undefined): Promise<JsonPage> {
  const file = new RemoteFile({ ...site, urlOf: () => url, isApi: true }, "", signal);
  const bytes = await readSmallFile(file, MAX_LISTING_BYTES);
  const about = { byteLength: bytes?.length ?? 0, link: file.headers?.get("link") ?? "" };
  try {
    return { ...about, json: JSON.parse(new TextDecoder().decode(bytes)) };
  } catch {
    return { ...about, json: undefined };
  }
}

function pathsOf(site: Site, entries: readonly unknown[], key: string): string[] {
  const paths = entries.map((entry) => Object(entry)[key]);
  if (paths.some((path) => typeof path !== "string")) throw unreadableListing(site);
  return paths.filter(staysInside);
}

/** A mirror may pass on links that name the Hub itself. Only their query is taken, so that no other host is ever asked. */
function nextPageOf({ link }: JsonPage, current: URL): URL | undefined {
  const target = NEXT_LINK.exec(link)?.[1];
  if (target === undefined) return undefined;
  const next = URL.parse(target, current.href);
  const isHere = next?.origin === current.origin && next.username === "" && next.password === "";
  return isHere ? next : new URL(next?.search ?? "", current);
}

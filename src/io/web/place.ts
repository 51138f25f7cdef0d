import { UsageError } from "../../format/errors.ts";
import { EXTENSION, isIndexPath } from "../../format/shard_index.ts";
import { quote, redactUrls } from "../../format/text.ts";
import { Client, type ClientOptions } from "./client.ts";
import { hubEndpoint, hubPlace, parseHubAddress } from "./hub.ts";

/** Where files are on the web. A path is plain text with `/` between its steps, and is relative to the place. */
export interface Place {
  readonly client: Client;
  /** What the caller named: a file, or a folder, which may be `""`. */
  readonly path: string;
  /** Set on the Hub. */
  readonly hub?: { readonly hasToken: boolean };
  /** Whether its addresses are answered at once, and never lead to a CDN. */
  readonly isApi?: boolean;
  urlOf(path: string): URL;
  /** What messages call a file. It has no query and no password. */
  nameOf(path: string): string;
  /** The paths of all files, where the server can tell. */
  list?(signal?: AbortSignal): Promise<string[]>;
}

/** How to find the files of a model. */
export interface PlaceOptions extends ClientOptions {
  /** The URL of a shard that an index names, for stores where each object has a signature of its own. */
  readonly shardUrl?: (shard: string) => string | URL;
}

/** The parameters of S3's and Google's signatures, which hold for one object only. */
const OBJECT_SIGNATURE = /[?&](x-amz-signature|x-goog-signature|signature)=/i;

/** A path as it goes in a URL, so that a name from a file cannot add a query or leave its folder. */
export function encodePath(path: string): string {
  return path.split("/").map(encodeURIComponent).join("/");
}

/** Understands an `http:`, `https:` or `hf:` address. Nothing is asked yet. */
export function placeOf(address: string | URL, options: PlaceOptions): Place {
  const text = String(address).replace(/^(?:hf|huggingface)\.co\//, "https://$&"),
    url = /^https?:/i.test(text) ? URL.parse(text) : null;
  if (!url && !text.startsWith("hf://")) {
    throw new UsageError(`${quote(redactUrls(text))} is not an http://, https:// or hf:// address.`);
  }
  const endpoint = hubEndpoint(), onHub = parseHubAddress(url ?? text, endpoint);
  return onHub ? hubPlace(onHub, endpoint, options) : webPlace(url!, options);
}

/** Whether the address is plainly that of a file. On the Hub, any other name may be a folder's. */
export function namesFile({ hub, path }: Place): boolean {
  return hub ? path.endsWith(EXTENSION) || isIndexPath(path) : path !== "";
}

function webPlace(given: URL, options: PlaceOptions): Place {
  const url = new URL(given), { username, password } = url, path = unescapeStep(url.pathname.split("/").at(-1)!);
  url.username = url.password = url.hash = "";
  const login = new TextEncoder().encode(`${unescapeStep(username)}:${unescapeStep(password)}`);
  const authorization = username || password ? `Basic ${btoa(String.fromCharCode(...login))}` : undefined;
  // A token for a whole folder, such as Azure's, holds for the shards too.
  const query = OBJECT_SIGNATURE.test(url.search) ? "" : url.search;
  const sibling = (other: string): URL => other === path ? url : new URL(`./${encodePath(other)}${query}`, url);
  return {
    client: new Client({ origin: url.origin, authorization }, options),
    path,
    urlOf: (other) => other !== path && options.shardUrl ? new URL(options.shardUrl(other)) : sibling(other),
    nameOf: (other) => url.origin + sibling(other).pathname,
  };
}

/** Decodes a part of a URL. A `%` that starts no escape stands for itself. */
export function unescapeStep(text: string): string {
  return new URLSearchParams(`=${text.replace(/[+&]/g, encodeURIComponent)}`).get("")!;
}

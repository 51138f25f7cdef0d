import { UsageError } from "../../format/errors.ts";
import { isWeightsName } from "../../format/file_kinds.ts";
import { mustBe } from "../../format/options.ts";
import { isIndexPath } from "../../format/shard_index.ts";
import { quote, redactUrls } from "../../format/text.ts";
import { parseHubAddress } from "../hub/address.ts";
import { hubEndpoint } from "../hub/settings.ts";
import { Client } from "./client.ts";
import { hubSite } from "./hub.ts";
import type { Site, SiteOptions } from "./site.ts";
import { encodePath, unescapeStep } from "./url_path.ts";

/** The parameters of S3's and Google's signatures, which hold for one object only. */
const OBJECT_SIGNATURE = /[?&](x-amz-signature|x-goog-signature|signature)=/i;

/** What a relative address counts from, in a page or its worker. */
function baseUrl(): string | undefined {
  const { document, location } = globalThis as { document?: { baseURI: string }; location?: { href: string } };
  return document?.baseURI ?? location?.href;
}

/** Understands an `http:`, `https:` or `hf:` address, or one that is relative to the page. Nothing is asked yet. */
export function siteOf(address: string | URL, options: SiteOptions): Site {
  if (typeof address !== "string" && !(address instanceof URL)) {
    throw mustBe(
      "An address",
      "a string or a URL",
      address,
      "For bytes, use deserialize(). For a Blob, use openBlob().",
    );
  }
  const text = String(address).replace(/^(?:hf|huggingface)\.co\//, "https://$&");
  const parsed = text.trim() === "" ? null : URL.parse(text, baseUrl());
  const url = /^https?:$/.test(parsed?.protocol ?? "") ? parsed : null;
  if (!url && !text.startsWith("hf://")) {
    throw new UsageError(`${quote(redactUrls(text))} is not an http://, https:// or hf:// address.`);
  }
  const endpoint = hubEndpoint();
  const onHub = parseHubAddress(url ?? text, endpoint);
  return onHub ? hubSite(onHub, endpoint, options) : webSite(url!, options);
}

function webSite(given: URL, options: SiteOptions): Site {
  const url = new URL(given);
  const { username, password } = url;
  const path = unescapeStep(url.pathname.split("/").at(-1)!);
  url.username = "";
  url.password = "";
  url.hash = "";
  const login = new TextEncoder().encode(`${unescapeStep(username)}:${unescapeStep(password)}`);
  const authorization = username || password ? `Basic ${btoa(String.fromCharCode(...login))}` : undefined;
  // A token for a whole folder, such as Azure's, holds for the shards too.
  const query = OBJECT_SIGNATURE.test(url.search) ? "" : url.search;
  const sibling = (other: string): URL => other === path ? url : new URL(`./${encodePath(other)}${query}`, url);
  return {
    client: new Client({ origin: url.origin, authorization }, options),
    path,
    urlOf: (other) => other !== path && options.shardUrl ? new URL(options.shardUrl(other), baseUrl()) : sibling(other),
    nameOf: (other) => url.origin + sibling(other).pathname,
  };
}

/** Whether the address is plainly that of a file. On the Hub, any other name may be a folder's. */
export function namesFile({ hub, path }: Site): boolean {
  return hub ? isWeightsName(path) || isIndexPath(path) : path !== "";
}

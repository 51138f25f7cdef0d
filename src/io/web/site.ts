import type { Known } from "../../format/options.ts";
import type { HubAddress } from "../hub/address.ts";
import type { Client, ClientOptions } from "./client.ts";
import type { Waiting } from "./failures.ts";

/** Where files are on the web. A path is plain text with `/` between its steps, and is relative to the place. */
export interface Site {
  readonly client: Client;
  /** What the caller named: a file, or a folder, which may be `""`. */
  readonly path: string;
  /** Set on the Hub. */
  readonly hub?: Hub;
  /** Whether its addresses are answered at once, and never lead to a CDN. */
  readonly isApi?: boolean;
  urlOf(path: string): URL;
  /** What messages call a file. It has no query and no password. */
  nameOf(path: string): string;
  /** The paths of all files, where the server can tell. */
  list?(signal?: AbortSignal): Promise<string[]>;
}

/** What is known of a repository on the Hub. */
export interface Hub {
  readonly address: HubAddress;
  readonly hasToken: boolean;
  /** Whether only the cache may be used. */
  readonly isOffline: boolean;
  /** Known once the Hub has answered. */
  commit(): string | undefined;
  /** Where a file or a folder of that commit is in the cache, if it is there. */
  cached(path: string): string | undefined;
}

/** How to find the files of a model. */
export interface SiteOptions extends ClientOptions, Waiting {
  /** The URL of a shard that an index names, for stores where each object has a signature of its own. */
  readonly shardUrl?: (shard: string) => string | URL;
}

/** The names of those options. */
export const SITE_OPTIONS: Known<SiteOptions> = {
  headers: true,
  fetch: true,
  retries: true,
  stallMs: true,
  onWait: true,
  shardUrl: true,
};

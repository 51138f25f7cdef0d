import { UsageError } from "../../format/errors.ts";
import type { HubAddress } from "../hub/address.ts";
import { cachedCommit, cachedFiles, cachedPath, COMMIT } from "../hub/cache.ts";
import { hubToken, isHubOffline } from "../hub/settings.ts";
import { Client, type ClientOptions } from "./client.ts";
import { notCached } from "./failures.ts";
import { fetchRevision, fetchTree, type RevisionInfo, unreadableListing } from "./hub_listing.ts";
import type { Site } from "./site.ts";
import { encodePath } from "./url_path.ts";

/** A repository. The first answer names a commit, and every later request asks for that one. */
export function hubSite(
  address: HubAddress,
  endpoint: string,
  options: ClientOptions,
): Site {
  const { kind, repository, revision, path } = address;
  const isOffline = isHubOffline();
  const token = hubToken();
  const origin = URL.parse(endpoint)?.origin;
  if (!origin?.startsWith("http")) throw new UsageError("HF_ENDPOINT must be an http:// or https:// address.");
  const client = new Client({ origin, authorization: token && `Bearer ${token}` }, options);
  let commit = isOffline ? cachedCommit(address) : COMMIT.exec(revision ?? "")?.[0];
  client.onHomeAnswer = (headers) => {
    commit ??= COMMIT.exec(headers.get("x-repo-commit") ?? "")?.[0];
  };
  const pinned = (): string => commit ?? encodeURIComponent(revision ?? "main");
  const root = `hf://${kind}${repository}${revision ? `@${revision}` : ""}`;
  const site: Site = {
    client,
    path,
    hub: {
      address,
      isOffline,
      hasToken: client.isAuthorized,
      commit: () => commit,
      cached: (file) => cachedPath(address, commit, file),
    },
    urlOf: (file) => new URL(`${endpoint}/${kind}${repository}/resolve/${pinned()}/${encodePath(file)}`),
    nameOf: (file) => file === "" ? root : `${root}/${file}`,
    async list(signal) {
      if (isOffline && !cachedPath(address, commit, "")) throw notCached(root);
      if (isOffline) return cachedFiles(address, commit);
      const api = `${endpoint}/api/${kind || "models/"}${repository}`;
      const describe = (): Promise<RevisionInfo> => fetchRevision(site, new URL(`${api}/revision/${pinned()}`), signal);
      // The pages of the tree name no commit, so that is settled first.
      const info = commit === undefined ? await describe() : undefined;
      commit ??= info?.commit;
      const paths = await fetchTree(site, new URL(`${api}/tree/${pinned()}?recursive=true`), signal) ??
        (info ?? await describe()).siblings;
      if (!paths) throw unreadableListing(site);
      return paths;
    },
  };
  return site;
}

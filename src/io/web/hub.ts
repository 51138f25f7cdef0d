import { UsageError } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import type { HubAddress } from "../hub/address.ts";
import { cachedCommit, cachedFiles, cachedPath, COMMIT } from "../hub/cache.ts";
import { hubToken, isHubOffline } from "../hub/settings.ts";
import { Client, type ClientOptions } from "./client.ts";
import { badAnswer, notCached } from "./failures.ts";
import { RemoteFile } from "./remote_file.ts";
import type { Site } from "./site.ts";
import { readSmallFile } from "./small_file.ts";
import { encodePath } from "./url_path.ts";

const MAX_LISTING_BYTES = 2 ** 26;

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
  client.onHomeAnswer = (headers) => commit ??= COMMIT.exec(headers.get("x-repo-commit") ?? "")?.[0];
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
      const urlOf = (): URL => new URL(`${endpoint}/api/${kind || "models/"}${repository}/revision/${pinned()}`);
      const bytes = await readSmallFile(new RemoteFile({ ...site, urlOf, isApi: true }, "", signal), MAX_LISTING_BYTES);
      try {
        const { sha, siblings } = JSON.parse(new TextDecoder().decode(bytes));
        commit ??= COMMIT.exec(sha)?.[0];
        return (siblings as { rfilename: string }[]).map(({ rfilename }) => rfilename.toString()).filter(staysInside);
      } catch {
        throw badAnswer(root, "the server's list of files cannot be read");
      }
    },
  };
  return site;
}

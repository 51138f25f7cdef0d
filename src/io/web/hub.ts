// The conventions of Hugging Face's Hub, as huggingface_hub 1.32 has them.
import { isAllowed, nodeProcess } from "../../../ffi/runtime.ts";
import { UsageError } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { quote, redactUrls } from "../../format/text.ts";
import { Client, type ClientOptions } from "./client.ts";
import { badAnswer } from "./failures.ts";
import { RemoteFile } from "./remote_file.ts";
import { encodePath, type Site, unescapeStep } from "./site.ts";
import { readSmallFile } from "./small_file.ts";

/** A file or a folder in a repository. */
export interface HubAddress {
  /** `datasets/`, `spaces/`, or nothing for a model. */
  readonly kind: string;
  readonly repository: string;
  readonly revision: string | undefined;
  readonly path: string;
}

const REPOSITORY = String.raw`(?:models/)?(datasets/|spaces/|)(\w[\w.-]*(?:/\w[\w.-]*)?)`;
/** Only these revisions may have slashes that are not escaped. */
const REVISION = String.raw`(refs/(?:pr/\d+|convert/[\w.-]+)|[^/]+)`;
const HF_ADDRESS = new RegExp(String.raw`^hf://${REPOSITORY}(?:@${REVISION})?(?:/(.*))?$`, "s");
const WEB_PATH = new RegExp(String.raw`^/${REPOSITORY}(?:/(?:resolve|blob|tree)/${REVISION}(?:/(.*))?)?/?$`, "s");
/** The Hub's own names. An address under any of them is asked of the endpoint. */
const HUB_HOST = /^(?:www\.)?(?:huggingface|hf)\.co$/;
const MAX_LISTING_BYTES = 2 ** 26;

function variable(name: string): string | undefined {
  return isAllowed({ name: "env", variable: name }) && nodeProcess()?.env[name] || undefined;
}

/** The Hub's address, without a final slash. */
export function hubEndpoint(): string {
  return (variable("HF_ENDPOINT") ?? "https://huggingface.co").replace(/\/+$/, "");
}

function hubToken(): string | undefined {
  if (/^(1|on|yes|true)$/i.test(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN") ?? "")) return undefined;
  const token = variable("HF_TOKEN") ?? variable("HUGGING_FACE_HUB_TOKEN") ?? savedToken();
  return token?.replace(/[\r\n]/g, "").trim() || undefined;
}

function savedToken(): string | undefined {
  const home = variable("HF_HOME") ?? `${variable("XDG_CACHE_HOME") ?? "~/.cache"}/huggingface`;
  const path = (variable("HF_TOKEN_PATH") ?? `${home}/token`)
    .replace(/^~(?=[/\\])/, () => variable("HOME") ?? variable("USERPROFILE") ?? "~");
  if (path.startsWith("~") || !isAllowed({ name: "read", path })) return undefined;
  try {
    return nodeProcess()?.getBuiltinModule("node:fs").readFileSync(path, "utf8");
  } catch {
    // Nobody has logged in.
    return undefined;
  }
}

/** Reads an `hf://` address, or the URL of a repository or a file on the Hub. Another URL gives `undefined`. */
export function parseHubAddress(address: string | URL, endpoint: string): HubAddress | undefined {
  const isWeb = address instanceof URL;
  const base = isWeb &&
    [endpoint, ...HUB_HOST.test(address.host) ? [address.origin] : []].find((start) =>
      address.href.startsWith(`${start}/`)
    );
  if (isWeb && !base) return undefined;
  const match = isWeb
    ? WEB_PATH.exec(address.pathname.slice(new URL(base as string).pathname.replace(/\/$/, "").length))
    : HF_ADDRESS.exec(address);
  const [, kind, repository, revision, given = ""] = match ?? [];
  // A mirror may serve plain files beside its repositories.
  if (isWeb && (!match || (revision === undefined && /\.(safetensors|json)$/.test(repository)))) return undefined;
  const path = (isWeb ? unescapeStep(given) : given).replace(/\/$/, "");
  if (!match || (path !== "" && !staysInside(path)) || /^\.\.?$/.test(unescapeStep(revision ?? ""))) {
    throw new UsageError(`${quote(redactUrls(String(address)))} is not of the form hf://owner/repo[@revision][/path].`);
  }
  return { kind, repository, revision: revision && unescapeStep(revision), path };
}

/** A repository. The first answer names a commit, and every later request asks for that one. */
export function hubSite(
  { kind, repository, revision, path }: HubAddress,
  endpoint: string,
  options: ClientOptions,
): Site {
  const token = hubToken(), origin = URL.parse(endpoint)?.origin;
  if (!origin?.startsWith("http")) throw new UsageError("HF_ENDPOINT must be an http:// or https:// address.");
  const client = new Client({ origin, authorization: token && `Bearer ${token}` }, options);
  let commit: string | undefined;
  client.onHomeAnswer = (headers) => commit ??= /^[0-9a-f]{40}$/.exec(headers.get("x-repo-commit") ?? "")?.[0];
  const pinned = (): string => commit ?? encodeURIComponent(revision ?? "main");
  const root = `hf://${kind}${repository}${revision ? `@${revision}` : ""}`;
  const site: Site = {
    client,
    path,
    hub: { hasToken: client.isAuthorized },
    urlOf: (file) => new URL(`${endpoint}/${kind}${repository}/resolve/${pinned()}/${encodePath(file)}`),
    nameOf: (file) => file === "" ? root : `${root}/${file}`,
    async list(signal) {
      const urlOf = (): URL => new URL(`${endpoint}/api/${kind || "models/"}${repository}/revision/${pinned()}`);
      const bytes = await readSmallFile(new RemoteFile({ ...site, urlOf, isApi: true }, "", signal), MAX_LISTING_BYTES);
      try {
        const { sha, siblings } = JSON.parse(new TextDecoder().decode(bytes));
        commit ??= /^[0-9a-f]{40}$/.exec(sha)?.[0];
        return (siblings as { rfilename: string }[]).map(({ rfilename }) => rfilename.toString()).filter(staysInside);
      } catch {
        throw badAnswer(root, "the server's list of files cannot be read");
      }
    },
  };
  return site;
}

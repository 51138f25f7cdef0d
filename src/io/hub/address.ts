import { UsageError } from "../../format/errors.ts";
import { staysInside } from "../../format/shard_index.ts";
import { quote, redactUrls } from "../../format/text.ts";
import { unescapeStep } from "../web/url_path.ts";

// Addresses on Hugging Face's Hub.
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

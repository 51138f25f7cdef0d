// The Hub's environment variables, as huggingface_hub 1.32 reads them.

import { isAllowed, nodeProcess } from "../../../ffi/runtime.ts";

function variable(name: string): string | undefined {
  return isAllowed({ name: "env", variable: name }) && nodeProcess()?.env[name] || undefined;
}

function isOn(value: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(value ?? "");
}

/** `path` with the home folder in place of a leading `~`, or `undefined` if that is not known. */
function expanded(path: string): string | undefined {
  // On Windows, Python ignores the HOME that Git's shell sets.
  const home = nodeProcess()?.platform === "win32" ? "USERPROFILE" : "HOME";
  const full = path.replace(/^~(?=[/\\]|$)/, () => variable(home) ?? "~");
  return full.startsWith("~") ? undefined : full;
}

function homeFolder(): string {
  return variable("HF_HOME") ?? `${variable("XDG_CACHE_HOME") ?? "~/.cache"}/huggingface`;
}

/** The Hub's address, without a final slash. */
export function hubEndpoint(): string {
  return (variable("HF_ENDPOINT") ?? "https://huggingface.co").replace(/\/+$/, "");
}

/** Whether the network must not be used. */
export function isHubOffline(): boolean {
  return isOn(variable("HF_HUB_OFFLINE") ?? variable("TRANSFORMERS_OFFLINE"));
}

/** The folder of the cache, if it is known. */
export function hubCacheFolder(): string | undefined {
  return expanded(variable("HF_HUB_CACHE") ?? variable("HUGGINGFACE_HUB_CACHE") ?? `${homeFolder()}/hub`);
}

/** The user's token, if there is one and it may be sent. */
export function hubToken(): string | undefined {
  if (isOn(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return undefined;
  const token = variable("HF_TOKEN") ?? variable("HUGGING_FACE_HUB_TOKEN") ??
    textIfThere(expanded(variable("HF_TOKEN_PATH") ?? `${homeFolder()}/token`));
  return token?.replace(/[\r\n]/g, "").trim() || undefined;
}

/** The text of a file, if there is a file system, and the file is there and may be read. */
export function textIfThere(path: string | undefined): string | undefined {
  if (path === undefined || !isAllowed({ name: "read", path })) return undefined;
  try {
    return nodeProcess()?.getBuiltinModule("node:fs").readFileSync(path, "utf8");
  } catch {
    return undefined;
  }
}

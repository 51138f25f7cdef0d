// The Hub's environment variables, as huggingface_hub 2.9 reads them.

import { isAllowed, nodeProcess } from "../../../ffi/runtime.ts";

const POSIX_VARIABLE = /\$\w+|\$\{[^}=]+\}/g;
/** Windows also has `%NAME%`, and doubles either sign to mean the sign itself. */
const WINDOWS_VARIABLE = /\$[\w-]+|\$\{[^}=]+\}|%[^%=]*%|\$\$/g;

function variable(name: string): string | undefined {
  return isAllowed({ name: "env", variable: name }) && nodeProcess()?.env[name] || undefined;
}

function isOn(value: string | undefined): boolean {
  return /^(1|on|yes|true)$/i.test(value ?? "");
}

/** Python's `expandvars`. A variable that is not set stays as it is. */
function withVariables(path: string): string {
  const pattern = nodeProcess()?.platform === "win32" ? WINDOWS_VARIABLE : POSIX_VARIABLE;
  return path.replace(pattern, (whole) => {
    if (whole === "%%" || whole === "$$") return whole[0];
    const name = whole.replace(/^(?:\$\{?|%)|[}%]$/g, "");
    return (isAllowed({ name: "env", variable: name }) ? nodeProcess()?.env[name] : undefined) ?? whole;
  });
}

/** `path` with its variables, and the home folder in place of a leading `~`. It is `undefined` if that is not known. */
function expanded(path: string): string | undefined {
  // On Windows, Python ignores the HOME that Git's shell sets.
  const home = nodeProcess()?.platform === "win32" ? "USERPROFILE" : "HOME";
  const full = path.replace(/^~(?=[/\\]|$)/, () => variable(home) ?? "~");
  return full.startsWith("~") ? undefined : withVariables(full);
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

/** Whether the cache is to have plain files in its snapshots. */
export function areHubSymlinksDisabled(): boolean {
  return isOn(variable("HF_HUB_DISABLE_SYMLINKS"));
}

/** The user's token, if there is one and it may be sent. With `HF_PROFILE`, only that profile's is used. */
export function hubToken(): string | undefined {
  if (isOn(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) return undefined;
  const profile = variable("HF_PROFILE");
  const token = profile === undefined
    ? variable("HF_TOKEN") ?? variable("HUGGING_FACE_HUB_TOKEN") ?? textIfThere(tokenPath())
    : storedToken(`oauth-${profile}`);
  return token?.replace(/[\r\n]/g, "").trim() || undefined;
}

function tokenPath(): string | undefined {
  return expanded(variable("HF_TOKEN_PATH") ?? `${homeFolder()}/token`);
}

/** The token of a section in `stored_tokens`, an INI file that `hf auth login` keeps beside the token. */
function storedToken(section: string): string | undefined {
  const lines = textIfThere(tokenPath()?.replace(/[^/\\]*$/, "stored_tokens"))?.split(/\r?\n/) ?? [];
  let current: string | undefined;
  for (const line of lines) {
    current = /^\s*\[(.+)\]/.exec(line)?.[1] ?? current;
    const token = /^\s*hf_token\s*[=:](.*)$/i.exec(line)?.[1];
    if (current === section && token !== undefined) return token;
  }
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

import { UsageError } from "../format/errors.ts";
import { readKey, type Trust, type VerifyFilesOptions } from "../integrity/mod.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** The options that say whom to trust. */
export const KEY_OPTIONS: CommandUsage["options"] = {
  key: { short: "k", value: "FILE", help: "a key in PEM form" },
  checksums: { help: "instead of a key: checksums, which show damage but say nothing of origin" },
};

/** The options of a detached signature. */
export const DETACHED_OPTIONS: CommandUsage["options"] = {
  detached: { help: "use model.sig, by OpenSSF Model Signing, which covers every file in the folder" },
  signature: { value: "FILE", help: "where that is, if it is not model.sig in the folder" },
  ignore: { value: "PATH", help: "leave this file or folder out of it, unless a loader could use it; may repeat" },
};

/** The option that narrows a check of a folder. */
export const ONLY_WEIGHTS_OPTION: CommandUsage["options"] = {
  "only-weights": { help: "with --key, check a folder's weights, and not its configuration, tokenizer or code" },
};

/** What the options say of the files that a key must cover. */
export function coverageOf(args: Arguments): Pick<VerifyFilesOptions, "signature" | "ignore" | "onlyWeights"> {
  return { signature: args.one("signature"), ignore: args.all("ignore"), onlyWeights: args.has("only-weights") };
}

/** Whether the options ask for a detached signature. */
export function asksForDetached(args: Arguments): boolean {
  return Object.keys(DETACHED_OPTIONS).some((name) => args.has(name));
}

/** Reads `--key` or `--checksums`. Exactly one must be given. */
export function trustOf(args: Arguments): Trust {
  const path = args.one("key");
  if ((path === undefined) !== args.has("checksums")) throw new UsageError("Give either --key FILE or --checksums.");
  return path === undefined ? { checksums: true } : { key: readKey(path) };
}

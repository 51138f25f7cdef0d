import { UsageError } from "../../format/errors.ts";
import { escapeText } from "../../format/text.ts";
import { type Algorithm, generateKeys, saveKeys } from "../../integrity/mod.ts";
import { IS_WINDOWS } from "../../io/files/paths.ts";
import type { Command } from "../command.ts";

export const keygen: Command = {
  summary: "Make a pair of keys: NAME.key to sign with, and NAME.pub to verify with",
  operands: [],
  options: {
    output: { short: "o", value: "NAME", help: "the path of both, without .key and .pub" },
    algorithm: {
      value: "NAME",
      help: "ecdsa-p256, which is the default, or ed25519, which the model-signing tool cannot verify",
    },
  },
  examples: ["-o release"],
  run(args) {
    const name = args.one("output");
    const algorithm = (args.one("algorithm") ?? "ecdsa-p256") as Algorithm;
    if (!name) throw new UsageError("Give -o NAME.");
    const [privateKey, publicKey] = saveKeys(name, generateKeys(algorithm));
    return {
      json: { algorithm, privateKey, publicKey },
      notes: IS_WINDOWS ? ["Whoever may read its folder may read the key. Keep it below your user folder."] : [],
      lines:
        () => [`Wrote ${escapeText(privateKey)}, which is to stay secret, and ${escapeText(publicKey)} (${algorithm})`],
    };
  },
};

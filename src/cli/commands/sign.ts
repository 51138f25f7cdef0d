import { escapeText } from "../../../mod.ts";
import { UsageError } from "../../format/errors.ts";
import { sign as signModel, signDetached } from "../../integrity/mod.ts";
import { isUrl, openInput } from "../../ops/mod.ts";
import type { Command } from "../command.ts";
import { IN_PLACE_OPTION, OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { counted } from "../text.ts";
import { asksForDetached, DETACHED_OPTIONS, KEY_OPTIONS, trustOf } from "../trust.ts";

export const sign: Command = {
  summary: "Put a signature in a model's metadata, or sign a whole folder",
  operands: ["INPUT"],
  options: {
    ...KEY_OPTIONS,
    key: { ...KEY_OPTIONS.key, help: "the private key, in PEM form" },
    ...OUTPUT_OPTIONS,
    ...IN_PLACE_OPTION,
    ...DETACHED_OPTIONS,
  },
  examples: ["model.safetensors --key release.key -o signed.safetensors", "llama/ --key release.key --detached"],
  async run(args, job) {
    const [input] = args.operands, trust = trustOf(args);
    if (!asksForDetached(args)) {
      const output = outputOf(args, job);
      using model = await openInput(input);
      const { target, options } = output(model);
      const note = trust.key ? "Signed it." : "Added checksums, which say nothing of origin.";
      return reportSaved(await signModel(target, model, { ...options, ...trust }), [note]);
    }
    if (!trust.key || isUrl(input) || args.has("in-place") || args.has("max-shard-size")) {
      throw new UsageError("--detached needs --key and a local input, and writes only the signature.");
    }
    const signed = await signDetached(input, {
      key: trust.key,
      signature: args.one("signature") ?? args.one("output"),
      ignore: args.all("ignore"),
      overwrite: args.has("force"),
      ...job(),
    });
    return {
      json: signed,
      lines: () => [`Signed ${counted(signed.files.length, "file")} in ${escapeText(signed.signature)}`],
    };
  },
};

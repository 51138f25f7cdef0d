import { escapeText } from "../../format/text.ts";
import { SAFETENSORS_FORMATS } from "../../formats/safetensors/format.ts";
import { type FileHashes, hashes } from "../../integrity/mod.ts";
import { openInput } from "../../open/input.ts";
import type { Command } from "../command.ts";
import { VARIANT_OPTION } from "../input.ts";
import { table } from "../text.ts";

export const hash: Command = {
  summary: "Print each file's SHA-256, its ModelSpec and kohya hash, and AutoV2 and AutoV3, from one read",
  operands: ["INPUT..."],
  options: VARIANT_OPTION,
  details: [
    "SHA-256 is of the whole file, as the Hub shows it. The ModelSpec and kohya hash is of everything after the",
    "header, with and without 0x, so it covers no name, dtype or shape. AutoV2 and AutoV3 are CivitAI's: the",
    "first 10 digits of the former, and the first 12 of the latter.",
  ],
  examples: ["lora.safetensors"],
  async run(args, job) {
    const files: FileHashes[] = [];
    for (const input of args.operands) {
      using model = await openInput(input, {
        signal: job().signal,
        formats: SAFETENSORS_FORMATS,
        variant: args.one("variant"),
      });
      files.push(...await hashes(model, job()));
    }
    return {
      json: { files },
      lines: () =>
        files.flatMap(({ path = "", sha256, modelspec, dataSha256, autoV2, autoV3 }) => [
          escapeText(path),
          ...table(
            Object.entries({
              "SHA-256": sha256,
              ModelSpec: modelspec,
              kohya: dataSha256,
              AutoV2: autoV2,
              AutoV3: autoV3,
            })
              .map(([name, value]) => [`  ${name}`, value]),
          ),
        ]),
    };
  },
};

import { escapeText } from "../../../mod.ts";
import { UsageError } from "../../format/errors.ts";
import { type Verification, verify as verifyModel, verifyDetached } from "../../integrity/mod.ts";
import { hasDetachedSignature, labelOf, openInput } from "../../ops/mod.ts";
import type { Command, Report } from "../command.ts";
import { withLocalCopy } from "../local_copy.ts";
import { counted, size } from "../text.ts";
import { asksForDetached, DETACHED_OPTIONS, KEY_OPTIONS, trustOf } from "../trust.ts";

function reportOf(input: string, verification: Verification): Report {
  const { signedBy, checks, files, byteLength } = verification, path = labelOf(input);
  const isDataOnly = !checks.some((check) => /signature|checksums|^sha256$/.test(check));
  const scope = checks.includes("detached signature") ? "every file" : "the weights, and no other file";
  return {
    json: { ok: true, path, originChecked: signedBy !== undefined, ...verification },
    lines: () => [
      `ok    ${escapeText(path)} (${counted(files, "file")}, ${size(byteLength)}): ${checks.join(", ")}`,
      signedBy
        ? `The key ${signedBy.slice(0, 16)} has signed ${scope}.`
        : "Its origin was not checked: that takes --key.",
      ...isDataOnly ? ["Nor were its names, dtypes and shapes, which that hash does not cover."] : [],
    ],
  };
}

export const verify: Command = {
  summary: "Check a model's signature, checksums and hashes",
  operands: ["INPUT"],
  options: {
    ...KEY_OPTIONS,
    key: { ...KEY_OPTIONS.key, help: "the public key to trust, in PEM form" },
    sha256: { value: "HEX", help: "a published hash of the whole file" },
    ...DETACHED_OPTIONS,
    detached: { help: "insist on model.sig, which is used anyway if the folder has one" },
  },
  examples: [
    "signed.safetensors --key release.pub",
    "llama/ --key release.pub --detached",
    "lora.safetensors --checksums",
  ],
  async run(args, job) {
    const [input] = args.operands, sha256 = args.one("sha256");
    const trust = sha256 === undefined || args.has("key") || args.has("checksums") ? trustOf(args) : {};
    const { key } = trust;
    if (!asksForDetached(args) && !(key && sha256 === undefined && hasDetachedSignature(input))) {
      using model = await openInput(input);
      return reportOf(input, await verifyModel(model, { ...trust, sha256, ...job() }));
    }
    if (!key || sha256 !== undefined) throw new UsageError("A detached signature needs --key, and takes no --sha256.");
    return await withLocalCopy({ input, wanted: /./, job }, async (path) => {
      const options = { key, signature: args.one("signature"), ignore: args.all("ignore"), ...job() };
      return reportOf(input, await verifyDetached(path, options));
    });
  },
};

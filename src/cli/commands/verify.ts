import { TensorfileError, UsageError } from "../../format/errors.ts";
import { counted, escapeText, quote, size } from "../../format/text.ts";
import { SAFETENSORS_FORMATS } from "../../formats/safetensors/format.ts";
import { type Verification, verify as verifyModel, verifyFiles } from "../../integrity/mod.ts";
import { componentsOf } from "../../model/pipeline.ts";
import { isUrl, kindOfInput, labelOf } from "../../open/input.ts";
import type { Command, Report } from "../command.ts";
import { openOperand, VARIANT_OPTION } from "../input.ts";
import { withLocalCopy } from "../local_copy.ts";
import { asksForDetached, coverageOf, DETACHED_OPTIONS, KEY_OPTIONS, ONLY_WEIGHTS_OPTION, trustOf } from "../trust.ts";

function reportOf(input: string, verification: Verification, isWholeFolder = false): Report {
  const { signedBy, checks, files, byteLength } = verification;
  const path = labelOf(input);
  const isDataOnly = !checks.some((check) => /signature|checksums|^sha256$/.test(check));
  const scope = isWholeFolder ? "every file that a loader could use" : "the weights, and no other file";
  return {
    json: { ok: true, path, originChecked: signedBy !== undefined, isWholeFolder, ...verification },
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
    ...ONLY_WEIGHTS_OPTION,
    ...VARIANT_OPTION,
  },
  examples: [
    "signed.safetensors --key release.pub",
    "llama/ --key release.pub",
    "lora.safetensors --checksums",
  ],
  async run(args, job) {
    const [input] = args.operands;
    const sha256 = args.one("sha256");
    const trust = sha256 === undefined || args.has("key") || args.has("checksums") ? trustOf(args) : {};
    const { key } = trust;
    const coverage = coverageOf(args);
    const isDetached = asksForDetached(args);
    if (isDetached && (!key || sha256 !== undefined)) {
      throw new UsageError("A detached signature needs --key, and takes no --sha256.");
    }
    const kind = key && await kindOfInput(input);
    const isWholeFolder = kind !== "file" && !coverage.onlyWeights;
    if (key && kind === "unlisted folder" && isWholeFolder) {
      throw new TensorfileError(
        "integrity",
        `Cannot trust ${quote(labelOf(input))}: the server does not say which files the folder has. ` +
          "Download it, or check the weights alone with --only-weights.",
      );
    }
    if (key && isWholeFolder && sha256 !== undefined) throw new UsageError("--sha256 is for one file: name it.");
    // A seal on the web is checked as the bytes arrive.
    if (!key || sha256 !== undefined || (isUrl(input) && kind !== "folder" && !isDetached)) {
      using model = await openOperand(args, { formats: SAFETENSORS_FORMATS });
      const all: Verification[] = [];
      for (const component of componentsOf(model).values()) {
        all.push(await verifyModel(component, { ...trust, sha256, ...job() }));
      }
      return reportOf(
        input,
        all.reduce((sum, more) => ({
          ...sum,
          checks: sum.checks.filter((check) => more.checks.includes(check)),
          files: sum.files + more.files,
          byteLength: sum.byteLength + more.byteLength,
        })),
      );
    }
    return await withLocalCopy({ input, wanted: /./, job }, async (path) => {
      const options = { key, ...coverage, detached: args.has("detached"), ...job() };
      return reportOf(input, await verifyFiles(path, options), isWholeFolder);
    });
  },
};

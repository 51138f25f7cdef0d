import type { JobOptions } from "../../engine/job_options.ts";
import { UsageError } from "../../format/errors.ts";
import { counted, escapeText, quoteSome } from "../../format/text.ts";
import { SAFETENSORS_FORMATS } from "../../formats/safetensors/format.ts";
import { addSignature, type DetachedOptions, listFilesAfter } from "../../integrity/detached.ts";
import { curveBitsOf, type Key, keyOf } from "../../integrity/keys.ts";
import { type Detached, sign as signModel, signDetached, type Trust } from "../../integrity/mod.ts";
import { isFolder } from "../../io/files/folder.ts";
import { codeOf } from "../../io/files/system_error.ts";
import { isUrl } from "../../open/input.ts";
import type { Commit } from "../../write/commit/commit.ts";
import { writeModel, type WriteModelOptions } from "../../write/folder/save_model.ts";
import type { Arguments } from "../arguments.ts";
import type { Command, Report } from "../command.ts";
import { openOperand, VARIANT_OPTION } from "../input.ts";
import { IN_PLACE_OPTION, MODEL_OUTPUT_OPTIONS, outputOf, reportSaved } from "../output.ts";
import { asksForDetached, DETACHED_OPTIONS, KEY_OPTIONS, trustOf } from "../trust.ts";

function linesOf({ files, signature, uncovered }: Detached, key: Key): string[] {
  return [
    `Signed ${counted(files.length, "file")} in ${escapeText(signature)}`,
    ...uncovered.length > 0
      ? [`A loader could use ${quoteSome(uncovered)}. Unless those are signed or removed, verify fails.`]
      : [],
    ...curveBitsOf(keyOf({ key }, "private")!)
      ? []
      : ["tensorfile verifies it. The model-signing tool takes only ECDSA keys."],
  ];
}

function reportDetached(signed: Detached, key: Key, notes: readonly string[] = []): Report {
  return { json: signed, lines: () => [...notes, ...linesOf(signed, key)] };
}

/** Whether the folder of `commit` will hold anything but the weights that it seals. */
async function hasMore(commit: Commit): Promise<boolean> {
  const changes = await commit.preview();
  const files = listFilesAfter(commit.stagingOf(".").folder, changes);
  return files.some(({ name, clutter }) => clutter === undefined && !changes.weights.includes(name));
}

/** Seals the weights. If a folder goes to a folder, a detached signature then covers whatever else is in that. */
async function seal(args: Arguments, trust: Trust, job: () => JobOptions): Promise<Report> {
  const [input] = args.operands;
  const { key } = trust;
  const inPlace = args.has("in-place");
  const output = outputOf(args, job);
  const detachedOptions = (): DetachedOptions => (
    { key: key!, ignore: args.all("ignore"), overwrite: inPlace || args.has("force"), ...job() }
  );
  const coversFolder = key !== undefined && isFolder(input);
  using model = await openOperand(args, { formats: SAFETENSORS_FORMATS }).catch((error) =>
    coversFolder && inPlace && ["ambiguous-folder", "file-not-found"].includes(codeOf(error)!)
      ? undefined
      : Promise.reject(error)
  );
  if (!model) {
    return reportDetached(await signDetached(input, detachedOptions()), key!, [
      "The folder is not one safetensors model, so no file got a seal.",
    ]);
  }

  const { target, options } = output(model);
  const write: WriteModelOptions["write"] = (to, component, options) =>
    signModel(to as string, component, { ...options, ...trust });
  let detached: Detached | undefined;
  async function signFolder(commit: Commit): Promise<void> {
    if (!coversFolder || !(inPlace || isFolder(target)) || !await hasMore(commit)) return;
    detached = await addSignature(commit, commit.stagingOf(".").label, detachedOptions());
  }
  const saved = await writeModel(target, model, { ...options, write, keepsTensors: true, beforeCommit: signFolder });
  if (!key) return reportSaved(saved, ["Added checksums, which say nothing of origin."]);
  if (!detached) return reportSaved(saved, ["Signed the weights, and no other file."]);
  const result = { ...saved, detached };
  return reportSaved(result, ["Signed the weights.", ...linesOf(detached, key)], { isResigned: true });
}

export const sign: Command = {
  summary: "Put a signature in a model's metadata, and for a folder, cover its other files too",
  operands: ["INPUT"],
  options: {
    ...KEY_OPTIONS,
    key: { ...KEY_OPTIONS.key, help: "the private key, in PEM form" },
    ...VARIANT_OPTION,
    ...MODEL_OUTPUT_OPTIONS,
    ...IN_PLACE_OPTION,
    ...DETACHED_OPTIONS,
    detached: { help: "change no file: write only model.sig, by OpenSSF Model Signing" },
  },
  examples: ["model.safetensors --key release.key -o signed.safetensors", "llama/ --key release.key --in-place"],
  async run(args, job) {
    const [input] = args.operands;
    const trust = trustOf(args);
    const { key } = trust;
    const ignoresInPlace = key && args.has("in-place") && !args.has("detached") && !args.has("signature");
    if (!asksForDetached(args) || ignoresInPlace) return await seal(args, trust, job);
    if (!key || isUrl(input) || args.has("in-place") || args.has("max-shard-size")) {
      throw new UsageError("--detached needs --key and a local input, and writes only the signature.");
    }
    const signature = args.one("signature") ?? args.one("output");
    return reportDetached(
      await signDetached(input, { key, signature, ignore: args.all("ignore"), overwrite: args.has("force"), ...job() }),
      key,
    );
  },
};

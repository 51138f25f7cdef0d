// What the commands that can write GGUF have in common.

import { GGUF_SCHEMES, type GgufScheme } from "../architectures/gguf/recipes.ts";
import { jobOf } from "../engine/job_options.ts";
import { UsageError } from "../format/errors.ts";
import { counted, escapeText, size } from "../format/text.ts";
import { GGUF_NAMES_NOTE } from "../formats/gguf/gguf.ts";
import type { ModelSource } from "../model/model_source.ts";
import { checkGgufScheme, saveGguf } from "../ops/save_gguf.ts";
import { isGgufPath } from "../write/files/output_path.ts";
import type { Arguments } from "./arguments.ts";
import type { Report } from "./command.ts";
import { removalNotes, type SaveDestination } from "./output.ts";

/** The options that choose or change tensors in ways that a scheme of GGUF settles. */
const IDLE_OPTIONS = ["for", "like", "group-size", "include", "exclude", "keep", "dtype", "saturate", "only-weights"];

/** The scheme of GGUF that the options ask for, if they ask for GGUF by the scheme or by the output's name. */
export function ggufSchemeOf(args: Arguments): GgufScheme | undefined {
  const scheme = args.one("scheme")?.toUpperCase();
  const isGgufScheme = scheme !== undefined && Object.hasOwn(GGUF_SCHEMES, scheme);
  if (!isGgufPath(args.one("output") ?? "")) {
    if (isGgufScheme) throw new UsageError(`${scheme} is a scheme of GGUF, so the output must end in .gguf.`);
    return undefined;
  }
  checkGgufScheme(scheme);
  const idle = IDLE_OPTIONS.find((name) => args.has(name));
  if (idle) throw new UsageError(`--${idle} does not apply to GGUF, where the scheme gives each tensor its type.`);
  return scheme;
}

/** Writes `model` as GGUF, and reports that after the command's own `notes`. */
export async function writeGguf(
  model: ModelSource,
  { target, options }: SaveDestination,
  { scheme, notes }: { scheme: GgufScheme; notes: readonly string[] },
): Promise<Report> {
  const { maxShardSize, overwrite } = options;
  const saved = await saveGguf(target, model, { scheme, maxShardSize, overwrite, ...jobOf(options) });
  const { files, removed, tensors, byteLength } = saved;
  const others = files.length > 1 ? ` and ${counted(files.length - 1, "further part")}` : "";
  return {
    json: saved,
    notes: [
      ...new Set([...notes.filter((note) => note !== GGUF_NAMES_NOTE), ...saved.notes]),
      ...removalNotes(removed),
    ],
    notesAreResult: true,
    lines: () => [`Wrote ${counted(tensors, "tensor")} (${size(byteLength)}) to ${escapeText(files[0])}${others}`],
  };
}

// Lists of SHA-256 digests, as sha256sum and its BSD relative write them.
import { basename, dirname } from "node:path";
import type { JobOptions } from "../../engine/job_options.ts";
import { TensorfileError } from "../../format/errors.ts";
import { CHECKSUMS_NAME } from "../../format/file_kinds.ts";
import { quoteSome } from "../../format/text.ts";
import { BundleFiles } from "../../integrity/bundle_files.ts";
import { within } from "../../io/files/paths.ts";
import type { Origin } from "./origin.ts";

const LINE = /^\\?(?:([0-9a-f]{64})(?:[ \t]+\*?(.+))?|SHA2?-?256 ?\((.+)\) ?= ?([0-9a-f]{64}))$/i;

/**
 * Checks the list at `path`. Its names can refer only to paths in `files`. `known` has the digests that were already
 * computed, by path.
 */
export async function checkList(
  { path, text = "" }: { path: string; text?: string },
  { files, known }: { files: ReadonlySet<string>; known: ReadonlyMap<string, string> },
  options: JobOptions,
): Promise<Origin> {
  const origin = (status: Origin["status"], value: string): Origin => ({
    path,
    source: "list of checksums",
    status,
    value,
  });
  const rows = text.split(/\r?\n/).map((line) => line.trim()).filter((line) => line !== "" && !line.startsWith("#"))
    .map((line) => LINE.exec(line));
  if (!rows.some(Boolean) && !CHECKSUMS_NAME.test(basename(path))) return origin("unchecked", "it has no SHA-256");
  if (rows.length === 0 || rows.includes(null)) {
    return origin("failed", "it has lines that are not a SHA-256 and a name");
  }

  const claims = rows.map((row) => {
    // A digest without a name is for the file that the list is named after, as in `model.bin.sha256`.
    const name = row![2] ?? row![3] ?? basename(path).replace(CHECKSUMS_NAME, "");
    return { name, digest: (row![1] ?? row![4]).toLowerCase(), file: fileFor(name, dirname(path), files) };
  }).filter(({ file }) => file !== path);
  const missing = claims.filter(({ file }) => file === undefined).map(({ name }) => name);
  if (missing.length > 0) return origin("failed", `it lists what is not there: ${quoteSome(missing)}`);
  try {
    using unknown = new BundleFiles(
      new Map(claims.filter(({ file }) => !known.has(file!)).map(({ file }) => [file!, file!])),
    );
    const digests = await unknown.digests(options);
    const wrong = claims.filter(({ file, digest }) => (known.get(file!) ?? digests.get(file!)) !== digest).map((
      { name },
    ) => name);
    return wrong.length > 0
      ? origin("failed", `it does not match ${quoteSome(wrong)}`)
      : origin("intact", `it matches ${quoteSome(claims.map(({ name }) => name), 3)}`);
  } catch (error) {
    if (error instanceof TensorfileError) return origin("failed", error.message);
    throw error;
  }
}

/**
 * The file that `name` refers to. Leading folders are dropped until one matches, since the list may have been made from
 * a parent folder.
 */
function fileFor(name: string, folder: string, files: ReadonlySet<string>): string | undefined {
  const steps = name.split(/[/\\]/).filter((step) => step !== "." && step !== "").slice(-32);
  return steps.map((_, i) => steps.slice(i).reduce((path, step) => within(path, step), folder)).find((path) =>
    files.has(path)
  );
}

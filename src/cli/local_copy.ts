import type { JobOptions } from "../engine/job_options.ts";
import { TensorfileError } from "../format/errors.ts";
import { download, isUrl } from "../ops/input.ts";
import type { Report } from "./command.ts";

/** Runs `use` on an input that must be on a disk. A URL is downloaded first, and the report speaks of the URL. */
export async function withLocalCopy(
  { input, wanted, job }: { input: string; wanted: RegExp; job: () => JobOptions },
  use: (path: string) => Promise<Report>,
): Promise<Report> {
  if (!isUrl(input)) return await use(input);
  using copy = await download(input, { wanted: (path) => wanted.test(path), ...job() });
  try {
    const { json, lines, failed } = await use(copy.path);
    const renamed = JSON.parse(
      JSON.stringify(json),
      (_, value) => typeof value === "string" ? copy.rename(value) : value,
    );
    return { json: renamed, failed, lines: () => Array.from(lines(), copy.rename) };
  } catch (error) {
    if (!(error instanceof TensorfileError)) throw error;
    const { code, message, cause, path, tensor } = error;
    throw new TensorfileError(code, copy.rename(message), { cause, path: path && copy.rename(path), tensor });
  }
}

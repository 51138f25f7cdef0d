import type { JobOptions } from "../engine/job_options.ts";
import { isUrl } from "../open/input.ts";
import type { Report } from "./command.ts";

/** Runs `use` on an input that must be on a disk. A URL is downloaded first, and the report speaks of the URL. */
export async function withLocalCopy(
  { input, wanted, job }: { input: string; wanted: RegExp; job: () => JobOptions },
  use: (path: string) => Promise<Report>,
): Promise<Report> {
  if (!isUrl(input)) return await use(input);
  const { copies, path } = await (await import("../io/hub/copies.ts")).copyOf(input, { wanted, ...job() });
  using _ = copies;
  try {
    const report = await use(path);
    const rename = (text: string): string => copies.rename(text);
    const json = JSON.parse(
      JSON.stringify(report.json),
      (_, value) => typeof value === "string" ? rename(value) : value,
    );
    return { ...report, json, notes: report.notes?.map(rename), lines: () => Array.from(report.lines(), rename) };
  } catch (error) {
    throw copies.renameIn(error);
  }
}

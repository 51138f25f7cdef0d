import type { JobOptions } from "../engine/job_options.ts";
import { runAsync } from "../engine/steps.ts";
import { explain, Fault } from "../format/errors.ts";
import { FORMATS } from "../formats/table.ts";
import { TemporaryCopies } from "../io/hub/copies.ts";
import { siteOf } from "../io/web/address.ts";
import { WebPlace } from "../io/web/place.ts";
import type { Site } from "../io/web/site.ts";
import { filesOf } from "../open/files_of.ts";
import { isUrl } from "../open/input.ts";
import type { Report } from "./command.ts";

/** Runs `use` on an input that must be on a disk. A URL is downloaded first, and the report speaks of the URL. */
export async function withLocalCopy(
  { input, wanted, job }: { input: string; wanted: RegExp; job: () => JobOptions },
  use: (path: string) => Promise<Report>,
): Promise<Report> {
  if (!isUrl(input)) return await use(input);
  const site = siteOf(input, {});
  const options = job();
  using copies = new TemporaryCopies(site, options);
  for (const path of await pathsToCopy(site, wanted, options.signal)) await copies.fetch(path);
  try {
    const report = await use(copies.pathOf(site.path));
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

/** A file with the shards or the data files that it names, or the `wanted` paths in a folder on the Hub. */
async function pathsToCopy(site: Site, wanted: RegExp, signal: AbortSignal | undefined): Promise<string[]> {
  using place = new WebPlace(site, signal);
  const { path } = site;
  try {
    const all = await place.listAll();
    if (!all || all.includes(path)) return await runAsync(filesOf(place, { path, notes: [] }, FORMATS));
    const prefix = path && `${path}/`;
    const paths = all.filter((file) => file.startsWith(prefix) && wanted.test(file.slice(prefix.length)));
    if (paths.length > 0) return paths;
    throw new Fault("file-not-found", "it names no file to read.");
  } catch (error) {
    throw explain("download", error, site.nameOf(path));
  }
}

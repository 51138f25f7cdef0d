import { type Steps, wait } from "../engine/steps.ts";
import { explain } from "../format/errors.ts";
import { isIndexPath } from "../format/shard_index.ts";
import type { ModelFormat } from "../formats/format.ts";
import type { Place } from "../io/place.ts";
import { isNamedAs } from "./candidates.ts";
import { dataPathOf } from "./data_files.ts";
import { FileOpener } from "./file_opener.ts";
import type { ModelLocation } from "./locate.ts";

/** The paths of all files that make up a model. Only a file that names others is read for that. */
export function* filesOf(place: Place, located: ModelLocation, formats: readonly ModelFormat[]): Steps<string[]> {
  const { path, set, components } = located;
  if (set) return set.names.map((name) => place.within(path, name));
  if (components) {
    const paths: string[] = [];
    for (const component of components.values()) paths.push(...yield* filesOf(place, component, formats));
    return paths;
  }
  if (!isIndexPath(path)) return [path, ...yield* dataFilesOf(place, path, formats)];
  const index = yield* wait(place.openIndex(path));
  index.close?.();
  return [path, ...new Set(index.weightMap.values().map((shard) => place.within(place.folderOf(path), shard)))];
}

/** The paths of the files in which the file at `path` has its tensors' data. */
export function* dataFilesOf(place: Place, path: string, formats: readonly ModelFormat[]): Steps<string[]> {
  if (!formats.some((format) => format.kind === "file" && format.hasDataFiles && isNamedAs(path, format))) return [];
  const opener = new FileOpener(place, { formats });
  try {
    const { container } = yield* opener.list(path);
    return [...new Set(container?.dataFiles.keys().map((name) => dataPathOf(place, path, name)))];
  } catch (error) {
    throw explain("open", error, place.nameOf(path));
  } finally {
    opener.abandon();
  }
}

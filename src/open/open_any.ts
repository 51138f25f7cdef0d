// Opening a model of any format on a disk.

import { dirname } from "node:path";
import { runSync } from "../engine/steps.ts";
import { TensorfileError } from "../format/errors.ts";
import { readHeader } from "../format/header_reader.ts";
import { isFolder, visibleNames } from "../io/files/folder.ts";
import { anchored } from "../io/files/paths.ts";
import { diskPlace } from "../io/files/place.ts";
import { resolveCached } from "../io/hub/cache.ts";
import type { Catalog } from "../model/catalog.ts";
import { settingsBeside } from "./config_file.ts";
import { locate, type Located, locateFile } from "./locate.ts";
import { openCatalog, type OpenOptions } from "./open.ts";
import { type LocatedOptions, openLocated } from "./open_located.ts";
import type { Opened } from "./summary.ts";

/** How to open a model of any format. */
export interface AnyOptions extends OpenOptions, LocatedOptions {}

/** Opens a file, an index or a folder on a disk. */
export function openOnDisk(given: string, options: AnyOptions): Opened {
  const path = resolveCached(given);
  const place = diskPlace(options);
  if (!isFolder(path)) return openLocatedOnDisk(locateFile(place, path), options);
  return inFolder(openLocatedOnDisk(runSync(locate(place, path, options)), options), { folder: anchored(path) });
}

/** Opens files that were located on a disk. */
export function openLocatedOnDisk(located: Located, options: AnyOptions): Opened {
  return runSync(openLocated(located, {
    place: diskPlace(options),
    openSafetensors: (file) => openCatalog(file, { mmap: options.mmap }, readHeader),
    surround(catalog, file) {
      const path = anchored(file);
      return { ...catalog, readSettings: () => settingsBeside(path) };
    },
    namesBeside,
  }, options));
}

function namesBeside(path: string): string[] {
  try {
    return visibleNames(dirname(path));
  } catch (error) {
    if (error instanceof TensorfileError) return [];
    throw error;
  }
}

/** Notes the folder that a model was opened by. A GGUF model's names would not fit a configuration beside it. */
export function inFolder(opened: Opened, home: Pick<Catalog, "folder" | "ownNames">): Opened {
  return opened.summary.format === "gguf" ? opened : { ...opened, catalog: { ...opened.catalog, ...home } };
}

import { dirname, normalize, relative, sep } from "node:path";
import { explain } from "../../format/errors.ts";
import { type Listing, listWith, type Reader } from "../../listing/listing.ts";
import type { Place } from "../place.ts";
import { isFolder } from "./folder.ts";
import { openIndex, shardsNamedBy } from "./index_file.ts";
import { leadsOut } from "./links.ts";
import { OpenFile, readWhole } from "./open_file.ts";
import { anchored, within } from "./paths.ts";
import { committedNames } from "./recovery.ts";
import { Windows } from "./windows.ts";

/**
 * Folders and files on a disk, for one opening: it lists each folder once. Links are followed, since the Hub's cache is
 * made of them.
 */
export function diskPlace({ mmap = true } = {}): Place {
  const listed = new Map<string, string[]>();
  return {
    width: 1,
    isLocal: true,
    nameOf: (path) => path,
    within: (folder, name) => within(folder, normalize(name)),
    folderOf: dirname,
    relative: (folder, path) => relative(folder, path).replaceAll(sep, "/"),
    addressOf: anchored,
    isFolder,
    leadsOut,
    readSmall: readWhole,
    list(folder) {
      const names = listed.get(folder) ?? committedNames(folder);
      listed.set(folder, names);
      return {
        files: names,
        get folders() {
          return names.filter((name) => isFolder(within(folder, name)));
        },
      };
    },
    openIndex,
    shardsNamedBy,
    open: (path, reader) => listFile(path, reader, mmap),
  };
}

/** Opens a file and lists it. With `mmap`, its tensors can be viewed. */
export function listFile<More>(path: string, reader: Reader<More>, mmap = true): Listing & More {
  const source = new OpenFile(path);
  const windows = new Windows(source, mmap);
  try {
    const listing = listWith(reader, source, {
      path,
      source,
      stamp: source.stamp,
      close: () => windows.close(),
      view: (entry) => windows.view(entry),
    });
    source.forgetStart();
    return listing;
  } catch (error) {
    source.close();
    throw explain("open", error, path);
  }
}

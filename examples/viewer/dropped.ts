/// <reference lib="dom.asynciterable" />

type Found = [path: string, file: File];

/** A page cannot tell an empty folder from one that holds only links. */
export const LINKS_ADVICE =
  "A browser does not follow symbolic links in a folder, and a snapshot in the Hugging Face " +
  "cache holds nothing else. Open the folder that has the links, select them all, and drop or choose those instead.";
export const NO_FILES = `The browser shows no files in that folder. ${LINKS_ADVICE}`;
const WITHHELD = "The browser did not let this page read that folder. It withholds some, such as ~/.cache. " +
  "Open the folder, select its files, and drop or choose those instead.";

/** For a folder that it withholds, Chromium may never answer. It answers at once for any other. */
const HANDLE_TIMEOUT_MS = 2000;

export function hasFolder({ items }: DataTransfer): boolean {
  return Array.from(items).some((item) => item.webkitGetAsEntry()?.isDirectory);
}

/** The files of a drop with their paths, those in its folders included. It must be called during the event. */
export async function droppedFiles({ items }: DataTransfer): Promise<Found[]> {
  const files = await flatten(items, filesOfItem);
  if (files.length === 0) throw new Error(NO_FILES);
  return files;
}

async function filesOfItem(item: DataTransferItem): Promise<Found[]> {
  const entry = item.webkitGetAsEntry();
  if (!entry?.isDirectory) {
    const file = item.getAsFile();
    return file ? [[file.name, file]] : [];
  }
  // In a page that was opened from a disk, Chromium cannot list an entry. It has handles instead.
  if (location.protocol !== "file:" || !("getAsFileSystemHandle" in item)) return await filesOfEntry(entry);
  const asked = (item.getAsFileSystemHandle as () => Promise<FileSystemHandle | null>)().catch(() => null);
  const timeout = new Promise<null>((resolve) => setTimeout(resolve, HANDLE_TIMEOUT_MS, null));
  const handle = await Promise.race([asked, timeout]);
  if (!handle) throw new Error(WITHHELD);
  return await filesOfHandle(handle, handle.name);
}

async function flatten<T>(items: Iterable<T>, filesOf: (item: T) => Promise<Found[]>): Promise<Found[]> {
  return (await Promise.all(Array.from(items, filesOf))).flat();
}

/** A folder such as `.git` has many files, and no model. */
function isHidden({ name }: { name: string }): boolean {
  return name.startsWith(".");
}

async function filesOfHandle(handle: FileSystemHandle, path: string): Promise<Found[]> {
  if (handle instanceof FileSystemFileHandle) return [[path, await handle.getFile()]];
  const handles = isHidden(handle) ? [] : await Array.fromAsync((handle as FileSystemDirectoryHandle).values());
  return await flatten(handles, (inner) => filesOfHandle(inner, `${path}/${inner.name}`));
}

async function filesOfEntry(entry: FileSystemEntry): Promise<Found[]> {
  if (entry.isFile) {
    return [[entry.fullPath, await new Promise((...ends) => (entry as FileSystemFileEntry).file(...ends))]];
  }
  if (isHidden(entry)) return [];
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const entries: FileSystemEntry[] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((...ends) => reader.readEntries(...ends));
    if (batch.length === 0) return await flatten(entries, filesOfEntry);
    entries.push(...batch);
  }
}

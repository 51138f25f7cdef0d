/// <reference lib="dom.asynciterable" />

type Found = [path: string, file: File];

/** The files of a drop with their paths, those in its folders included. It must be called during the event. */
export async function droppedFiles({ items }: DataTransfer): Promise<Found[]> {
  const files = await flatten(items, async (item) => {
    const entry = item.webkitGetAsEntry();
    const file = item.getAsFile();
    if (!entry?.isDirectory) return file ? [[file.name, file]] : [];
    // Only Chromium has handles, and only they work there in a page that was opened from a disk.
    const handle = await (item as { getAsFileSystemHandle?(): Promise<FileSystemHandle> }).getAsFileSystemHandle?.();
    return await (handle ? filesOfHandle(handle, handle.name) : filesOfEntry(entry));
  });
  if (files.length === 0) throw new Error("That folder holds no files.");
  return files;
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
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const entries: FileSystemEntry[] = [];
  const next = (): Promise<FileSystemEntry[]> => new Promise((...ends) => reader.readEntries(...ends));
  for (let some; !isHidden(entry) && (some = await next()).length > 0;) entries.push(...some);
  return await flatten(entries, filesOfEntry);
}

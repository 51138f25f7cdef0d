// The folder that an output goes to: made when it is first needed, and the place for a writer's spools.
import { createReadStream } from "node:fs";
import { makeFolder, removeEmpty } from "../../io/files/folder.ts";
import { anchored, within } from "../../io/files/paths.ts";
import { scratchName } from "../../io/files/scratch_names.ts";
import { systemError } from "../../io/files/system_error.ts";
import type { Destination, Spool } from "../sink.ts";
import { TemporaryFile } from "./temporary_file.ts";

const READ_BYTES = 2 ** 20;

/** `files`, whose `folder` need not exist yet. A write that fails takes back the folders that it made. */
export function withFolder(folder: string, files: Destination): Destination {
  const full = anchored(folder);
  const { path = folder } = files;
  const made: string[] = [];

  function make(): void {
    try {
      made.push(...makeFolder(full));
    } catch (error) {
      throw systemError("write", path, error);
    }
  }

  return {
    ...files,
    open: (layouts, index) => (make(), files.open(layouts, index)),
    spool: () => (make(), spoolAt(within(full, scratchName("tmp")), path)),
    async discard(reason) {
      await files.discard(reason);
      removeEmpty(made);
    },
  };
}

function spoolAt(path: string, label: string): Spool {
  const file = new TemporaryFile(path, label, {});
  return {
    write: (bytes, byteOffset) => file.write(bytes, byteOffset),
    finish: () => file.abandon(),
    async *read() {
      try {
        yield* createReadStream(path, { highWaterMark: READ_BYTES });
      } catch (error) {
        throw systemError("write", label, error);
      }
    },
    remove: () => file.remove().catch(() => {}),
  };
}

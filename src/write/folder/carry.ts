// Copying a model's other files into the commit that writes its weights.

import { posix } from "node:path";
import { changedSinceOpening } from "../../engine/source.ts";
import { explain, Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { OpenFile, readWhole, withFile } from "../../io/files/open_file.ts";
import type { ConfigEdit } from "../../model/config_edit.ts";
import type { LeftBehind } from "../../model/home.ts";
import { MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import type { Commit } from "../commit/commit.ts";
import { outputExists } from "../commit/staging.ts";
import type { SaveOptions } from "../save.ts";
import { editConfig } from "./config_edit.ts";

/** What has been done with a folder's other files. All names are paths from that folder. */
export interface Carried {
  /** The files that were copied. */
  readonly carried: readonly string[];
  /** Those that were left out. */
  readonly leftBehind: readonly LeftBehind[];
  /** Those that were changed, and how. */
  readonly edited: readonly { readonly name: string; readonly changes: readonly string[] }[];
}

const COMPARED_BYTES = 2 ** 22;

/** Copies files into one commit, and keeps the report of that. */
export class Carrier {
  readonly #commit: Commit;
  readonly #options: Pick<SaveOptions, "overwrite" | "signal">;
  /** By file. A commit has a file looked at again if another writer changes it meanwhile, and the last look counts. */
  readonly #outcomes = new Map<string, { isCopied?: boolean; changes?: readonly string[]; reason?: string }>();
  readonly #unparsed = new Set<string>();

  constructor(commit: Commit, options: Pick<SaveOptions, "overwrite" | "signal">) {
    this.#commit = commit;
    this.#options = options;
  }

  get report(): Carried {
    const outcomes = [...this.#outcomes];
    return {
      carried: outcomes.filter(([, { isCopied }]) => isCopied).map(([name]) => name),
      leftBehind: outcomes.flatMap(([name, { reason }]) => reason ? { name, reason } : []),
      edited: outcomes.flatMap(([name, { changes }]) => changes?.length ? { name, changes } : []),
    };
  }

  /** Sentences on the configurations that were copied although they cannot be parsed. */
  get notes(): string[] {
    return Array.from(
      this.#unparsed,
      (name) => `${quote(name)} is not a JSON object in UTF-8, so no loader will read it.`,
    );
  }

  leave({ name, reason }: LeftBehind): void {
    this.#outcomes.set(name, { reason });
  }

  /** Adds a copy of the file at `path` as `name`. With `edit`, it is a configuration. */
  add(name: string, path: string, edit?: ConfigEdit): Promise<void> {
    let stamp: string | undefined;
    return this.#commit.addFile(name, async () => {
      const source = new OpenFile(path);
      try {
        // Where a model is saved into its own folder, the file that another writer has changed is the source itself.
        stamp ??= source.stamp;
        if (source.stamp !== stamp) throw explain("copy", changedSinceOpening(), path);
        return await this.#stage(name, source, edit);
      } finally {
        source.close();
      }
    });
  }

  async #stage(name: string, source: OpenFile, edit: ConfigEdit | undefined): Promise<string | undefined> {
    const staging = this.#commit.stagingOf(posix.dirname(name));
    const last = posix.basename(name);
    const edited = edit && editedConfig(source, edit);
    if (edit && !edited) this.#unparsed.add(name);
    const changes = edited?.changes ?? [];
    const isThere = staging.existing(last) !== undefined;
    const isSame = isThere && isCopyOf(staging.pathOf(last), source);
    this.#outcomes.set(name, {});
    if (isSame && changes.length === 0) return undefined;
    if (isThere && !isSame && this.#options.overwrite === false) {
      // The weights would be misread with any other configuration.
      if (edit?.values) throw outputExists(staging.labelOf(last));
      this.leave({ name, reason: "the output has its own, which only overwriting replaces" });
      return undefined;
    }
    this.#outcomes.set(name, { isCopied: !isSame, changes });
    // Writing the same bytes again would close the folder to readers for nothing.
    if (edited && isThere && hasBytes(staging.pathOf(last), edited.bytes)) return undefined;
    const file = edited
      ? await staging.stage(edited.bytes, last)
      : await staging.stageCopy(source.path, last, this.#options);
    source.verify();
    return staging.nameOf(file);
  }
}

function hasBytes(path: string, bytes: Uint8Array): boolean {
  const present = readWhole(path, bytes.length);
  return present !== undefined && Buffer.compare(present, bytes) === 0;
}

function editedConfig(file: OpenFile, edit: ConfigEdit): ReturnType<typeof editConfig> | undefined {
  try {
    return editConfig(file.whole(MAX_CONFIG_BYTES) ?? new Uint8Array(), edit);
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
    if (edit.dtype === undefined && !edit.isDequantized && !edit.values) return undefined;
    const detail = "it is not a JSON object in UTF-8, so it cannot be made to describe the new weights. Correct it. " +
      "To write only the weights, pass { onlyWeights: true }.";
    throw explain("edit", new Fault("unsupported-job", detail), file.path);
  }
}

/** Whether the file at `path` has the bytes of `source`. */
export function isCopyOf(path: string, source: OpenFile): boolean {
  return withFile(path, (file) => {
    if (file.stamp === source.stamp) return true;
    const [left, right] = [file, source].map(() => new Uint8Array(Math.min(COMPARED_BYTES, file.byteLength)));
    for (let at = 0; file.byteLength === source.byteLength; at += COMPARED_BYTES) {
      if (at >= file.byteLength) return true;
      file.readIntoSync(left.subarray(0, file.byteLength - at), at);
      source.readIntoSync(right.subarray(0, file.byteLength - at), at);
      if (Buffer.compare(left, right) !== 0) break;
    }
    return false;
  });
}

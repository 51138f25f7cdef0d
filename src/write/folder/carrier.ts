// Copies of a model's other files, which wait under hidden names until its weights are in place.

import { posix } from "node:path";
import { explain, Fault } from "../../format/errors.ts";
import { OpenFile, withFile } from "../../io/files/open_file.ts";
import type { LeftBehind } from "../../model/home.ts";
import { MAX_CONFIG_BYTES } from "../../quantized/settings.ts";
import { outputExists } from "../files/staging.ts";
import { inOrderOfAppearance, StagingTree } from "../files/staging_tree.ts";
import type { TemporaryFile } from "../files/temporary_file.ts";
import type { SaveOptions } from "../save.ts";
import { type ConfigEdit, editConfig } from "./config_edit.ts";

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

/** Stages files in and below one folder. */
export class Carrier extends StagingTree {
  readonly report = {
    carried: [] as string[],
    leftBehind: [] as LeftBehind[],
    edited: [] as Carried["edited"][number][],
  };
  readonly #options: Pick<SaveOptions, "overwrite" | "signal">;
  readonly #staged = new Map<string, TemporaryFile>();

  constructor(folder: string, options: Pick<SaveOptions, "overwrite" | "signal">) {
    super(folder);
    this.#options = options;
  }

  /** Stages a copy of the file at `path` as `name`. With `edit`, it is a configuration. */
  async add(name: string, path: string, edit?: ConfigEdit): Promise<void> {
    const staging = this.stagingOf(posix.dirname(name));
    const last = posix.basename(name);
    const source = new OpenFile(path);
    try {
      const edited = edit && editedConfig(source, edit);
      const { changes = [] } = edited ?? {};
      const isThere = staging.existing(last) !== undefined;
      const isSame = isThere && isCopyOf(staging.pathOf(last), source);
      if (isSame && changes.length === 0) return;
      if (isThere && !isSame && this.#options.overwrite === false) {
        // The weights would be misread with any other configuration.
        if (edit?.values) throw outputExists(staging.labelOf(last));
        return void this.report.leftBehind.push({
          name,
          reason: "the output has its own, which only overwriting replaces",
        });
      }
      const file = await (edited ? staging.stage(edited.bytes, last) : staging.stageCopy(path, last, this.#options));
      source.verify();
      this.#staged.set(name, file);
      if (!isSame) this.report.carried.push(name);
      if (changes.length > 0) this.report.edited.push({ name, changes });
    } finally {
      source.close();
    }
  }

  /** Gives the files their names. */
  async publish(): Promise<void> {
    for (const name of inOrderOfAppearance([...this.#staged.keys()])) {
      await this.stagingOf(posix.dirname(name)).publish(this.#staged.get(name)!, posix.basename(name));
    }
  }
}

function editedConfig(file: OpenFile, edit: ConfigEdit): ReturnType<typeof editConfig> | undefined {
  try {
    return editConfig(file.whole(MAX_CONFIG_BYTES) ?? new Uint8Array(), edit);
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
    if (edit.dtype === undefined && !edit.isDequantized && !edit.values) return undefined;
    const detail = "it is not a JSON object in UTF-8, and would undo this job. Correct it, or write only the weights.";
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

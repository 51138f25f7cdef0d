import { basename } from "node:path";
import { chooseModel, isFolder, modelOfIndex, USUAL_NAMES } from "../files/folder.ts";
import { isIndexPath } from "../files/open.ts";

/** Where a model lies. */
export interface Location {
  /** Its file, or its index. */
  readonly path: string;
  /** Whether that is an index. */
  readonly sharded: boolean;
  /** What a copy of it in another folder must be called for the same loaders to find it. */
  readonly fileName: string;
}

/** Finds the model that `open(path)` opens. */
export function locate(given: string): Location {
  const path = isFolder(given) ? chooseModel(given) : given, name = modelOfIndex(basename(path)) ?? basename(path);
  const fileName = USUAL_NAMES.find((usual) => usual.split(".")[0] === name.split(".")[0]) ?? USUAL_NAMES[0];
  return { path, sharded: isIndexPath(path), fileName };
}

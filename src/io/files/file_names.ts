// Names that a file system refuses, or takes for other names.
import process from "node:process";
import { existsSync, readdirSync } from "node:fs";
import { isAllowed } from "../../../ffi/runtime.ts";
import { anchored, IS_WINDOWS, within } from "./paths.ts";

const DEVICE = /^(?:con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]|conin\$|conout\$) *(?:\.|$)/i;
/** A colon would start a hidden stream of another file, and a last dot or space is dropped by most programs. */
const FORBIDDEN = /[<>:"\\|?*]|[^ -\uffff]|[. ]$/;
/** Such as `GIT~1`, which is a second name of `.git`. */
const SHORT_ALIAS = /^[^.]{1,6}~\d+(?:\.[^.]{1,3})?$/;

/** Whether a new file can have the relative path `name`, which has `/` between its steps. */
export function isFitName(name: string): boolean {
  return !IS_WINDOWS || !name.split("/").some((step) => [DEVICE, FORBIDDEN, SHORT_ALIAS].some((is) => is.test(step)));
}

/** The reason to give where `isFitName` refuses a name. */
export const UNFIT_NAME = "a name that Windows does not allow";

function folded(name: string): string {
  return name.normalize().toUpperCase();
}

/** A function that takes the paths of a folder's new files in turn, and says why one cannot be made. */
export function nameChecker(): (name: string) => string | undefined {
  const seen = new Map<string, string>();
  const ignoresCase = IS_WINDOWS || process.platform === "darwin";
  return (name) => {
    if (!isFitName(name)) return UNFIT_NAME;
    const first = seen.get(folded(name)) ?? name;
    seen.set(folded(name), first);
    return ignoresCase && first !== name ? "a name that differs from another only in case" : undefined;
  };
}

/** A function that gives a name as `folder` lists it, which may be in another case where the file system ignores that. */
export function spellingIn(folder: string): (name: string) => string {
  const listed = new Set(namesIfAllowed(anchored(folder)));
  let byFolded: Map<string, string[]> | undefined;
  return (name) => {
    if (listed.has(name)) return name;
    byFolded ??= Map.groupBy(listed, folded);
    const other = byFolded.get(folded(name))?.[0];
    return other !== undefined && existsSync(within(folder, name)) ? other : name;
  };
}

/** Whether two names are those of one entry of `folder`. It is listed only if they differ in case alone. */
export function isSameName(folder: string, left: string, right: string): boolean {
  if (left === right || folded(left) !== folded(right)) return left === right;
  const spelled = spellingIn(folder);
  return spelled(left) === spelled(right);
}

function namesIfAllowed(path: string): string[] {
  try {
    return isAllowed({ name: "read", path }) ? readdirSync(path) : [];
  } catch {
    // It is not there yet, or may be entered but not listed.
    return [];
  }
}

// Which files of a folder a signature has to cover.
import { isAbsolute, posix, relative, resolve, sep } from "node:path";
import { isFolder } from "../io/files/folder.ts";
import type { ListedFile } from "../io/files/tree.ts";
import { headAt } from "../io/files/open_file.ts";
import { CODE_NAME, isWeightsName, startsAsWeights } from "../format/file_kinds.ts";
import { isIndexPath } from "../format/shard_index.ts";

/** What OpenSSF Model Signing leaves out by default. */
export const GIT_PATHS: readonly string[] = [".git", ".gitattributes", ".github", ".gitignore"];

/** Files for people, and those of signing itself. */
const INERT_NAME =
  /\.(md|rst|pdf|png|jpe?g|gif|webp|log|sig|asc|pub|sha256)$|^(licen[cs]e|copying|notice|readme|sha256sums)(\.txt)?$/i;
const SETTINGS_NAME =
  /\.(json|ya?ml|toml|jinja2?|model|spm|tiktoken|vocab|bpe|codes)$|^(vocab|merges|requirements).*\.txt$/i;
/** Below the top of a folder, JSON and YAML are as likely to be logs. */
const LOADED_SETTINGS = /config|token|vocab|template|index|modules|params|processor|tekken/i;

/** `paths`, which are absolute or count from `folder`, as names in that folder. Those outside it are dropped. */
export function namesIn(folder: string, paths: readonly string[]): string[] {
  return paths.map((path) => relative(folder, resolve(folder, path))).filter((name) => !isAbsolute(name))
    .map((name) => name.replaceAll(sep, "/")).filter((name) => !/^(\.\.(\/|$)|$)/.test(name));
}

/** A test for the files that lie at or under one of `ignored`. */
export function under(ignored: readonly string[]): (file: ListedFile) => boolean {
  const names = new Set(ignored);
  return ({ name }) => name.split("/").some((_, i, steps) => names.has(steps.slice(0, i + 1).join("/")));
}

/** Whether a file is weights, in any format, or an index of them. */
export function holdsWeights({ name, path, isShard, clutter }: ListedFile): boolean {
  if (clutter !== undefined) return false;
  return isShard || isWeightsName(name) || /\.(safetensors|bin)\b.*\.json$/.test(name) && isIndexPath(name) ||
    startsAsWeights(headAt(path));
}

/**
 * Whether a loader could use a file. One that is ignored counts if it is of a kind that loaders read. Any other counts
 * unless it is of a kind that they do not.
 */
export function couldBeLoaded(file: ListedFile, isIgnored: boolean): boolean {
  const { name, path, isLink, clutter } = file;
  const last = posix.basename(name);
  if (clutter !== undefined) return false;
  if (holdsWeights(file) || (isLink && isFolder(path))) return true;
  if (GIT_PATHS.includes(name.split("/")[0])) return false;
  if (!isIgnored) return !INERT_NAME.test(last);
  return CODE_NAME.test(last) ||
    (SETTINGS_NAME.test(last) && (name === last || !/\.(json|ya?ml|toml)$/i.test(last) || LOADED_SETTINGS.test(last)));
}

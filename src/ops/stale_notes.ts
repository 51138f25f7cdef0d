import { modelOfIndex } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import { bundlePathOf } from "../io/files/folder.ts";
import { exists } from "../io/files/system_error.ts";
import { isSealKey } from "../write/stale.ts";
import type { Saved } from "../write/write.ts";

/** Sentences that say which hashes and signatures a save has made stale, and whether loaders would take another file. */
export function staleNotesOf(
  { files, staleKeys }: Saved,
  { isResigned = false }: { readonly isResigned?: boolean } = {},
): string[] {
  const bundle = files.length > 0 ? bundlePathOf(files[0]) : "";
  const last = files.at(-1) ?? "";
  const single = modelOfIndex(last);
  const isHidden = single !== undefined && !files.includes(single) && exists(single);
  return [
    ...isHidden
      ? [`${quote(single)} is another model and was left alone. Loaders that are given the folder take that one.`]
      : [],
    ...staleKeys.filter((key) => !isSealKey(key))
      .map((key) => `Removed the metadata ${quote(key)}: it was a hash of data that has changed.`),
    ...staleKeys.some(isSealKey)
      ? ["Removed the signature and the checksums, which no longer hold. Sign it again."]
      : [],
    ...!isResigned && exists(bundle)
      ? [`The detached signature ${quote(bundle)} does not cover what was written. Sign again.`]
      : [],
  ];
}

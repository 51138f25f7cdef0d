import { bundlePathOf } from "../files/folder.ts";
import { exists } from "../files/system_error.ts";
import { quote } from "../format/text.ts";
import { isSealKey } from "../model/stale.ts";
import type { Saved } from "../model/write.ts";

/** Sentences that say which hashes and signatures a save has made stale. */
export function staleNotesOf({ files, staleKeys }: Saved): string[] {
  const bundle = files.length > 0 ? bundlePathOf(files[0]) : "";
  return [
    ...staleKeys.filter((key) => !isSealKey(key))
      .map((key) => `Removed the metadata ${quote(key)}: it was a hash of data that has changed.`),
    ...staleKeys.some(isSealKey)
      ? ["Removed the signature and the checksums, which no longer hold. Sign it again."]
      : [],
    ...exists(bundle) ? [`The detached signature ${quote(bundle)} does not cover what was written. Sign again.`] : [],
  ];
}

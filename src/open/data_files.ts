// Files that a model file names as the place of its tensors' data. Their names come from that file, and are not trusted.
import type { Steps } from "../engine/steps.ts";
import type { Fault } from "../format/errors.ts";
import { staysInside } from "../format/shard_index.ts";
import { quote } from "../format/text.ts";
import type { Container } from "../formats/container.ts";
import { extentOf } from "../formats/extent.ts";
import { LIMITS, overLimit, unsupported } from "../formats/faults.ts";
import { missingFiles } from "../formats/file_set.ts";
import type { Place } from "../io/place.ts";
import { type Listing, noHeader } from "../listing/listing.ts";
import type { FileOpener } from "./file_opener.ts";
import { openEach } from "./shards.ts";

/** The path of the file that the model file at `owner` calls `name`. Throws a `Fault` unless it is in the same folder or below. */
export function dataPathOf(place: Place, owner: string, name: string): string {
  const refuse = (reason: string): Fault => unsupported(`it has its data in ${quote(name)}, which ${reason}`);
  if (!staysInside(name)) throw refuse("is not a path inside its folder");
  if (name.split(/[/\\]/).some((step) => step.startsWith(".") && step !== ".")) throw refuse("is hidden");
  const path = place.within(place.folderOf(owner), name);
  if (place.leadsOut?.(path, owner)) throw refuse("is a link out of its folder. Put a copy of the file in its place");
  return path;
}

/** Opens the data files of the `container` of the file at `owner`, and gives it their bytes. Throws a `Fault`. */
export function* openDataFiles(
  place: Place,
  { dataFiles }: Container,
  { owner, opener }: { owner: string; opener: FileOpener },
): Steps<Listing[]> {
  if (dataFiles.size > LIMITS.files) throw overLimit("the files of one checkpoint", LIMITS.files);
  const paths = new Map(Array.from(dataFiles.keys(), (name) => [name, dataPathOf(place, owner, name)]));
  if (place.isListingOnly) return [];
  const { found, missing } = yield* openEach(
    place,
    [...new Set(paths.values())],
    (path) => opener.open(path, noHeader),
  );
  if (missing.length > 0) throw missingFiles(missing.map((path) => place.relative(place.folderOf(owner), path)).sort());
  for (const [name, path] of paths) dataFiles.set(name, extentOf(found.get(path)!.source));
  return [...found.values()];
}

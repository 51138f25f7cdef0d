// The files of a folder that could be its model, and the choice among them.
import { type Steps, wait } from "../engine/steps.ts";
import { isTrainingState, USUAL_PICKLES } from "../format/file_kinds.ts";
import { modelOfIndex, modelOfShard } from "../format/shard_index.ts";
import { quote, quoteSome } from "../format/text.ts";
import { isSafetensorsFormat } from "../formats/detect.ts";
import type { FileFormat, ModelFormat } from "../formats/format.ts";
import type { Place } from "../io/place.ts";
import { noHeader } from "../listing/listing.ts";
import { chooseAmong, modelsIn, ofVariant } from "./folder.ts";

const USUAL_STEM = /^(?:pytorch_|adapter_|diffusion_pytorch_)?model(?:_fsdp)?\./;
/** What follows a file's name in that of its index. A variant such as `fp16` comes before `.json`. */
const INDEX_ENDING = /\.index(?:\.[^.]+)?\.json$/;
/** A copy of a model in four bits would be about this share of it, so a smaller file holds something else. */
const LEAST_SHARE_OF_COPY = 1 / 10;

/** The files and indexes of a folder that compete with each other. */
export interface Tier {
  readonly formats: readonly FileFormat[];
  readonly names: readonly string[];
}

/** Whether `name` is a file or an index of `format`, by its ending. */
export function isNamedAs(name: string, { extensions }: FileFormat): boolean {
  const file = name.replace(INDEX_ENDING, "");
  return extensions.some((extension) => file.endsWith(extension));
}

/** The tiers that have a candidate in `folder`, in the order of `formats`. */
export function* candidatesIn(
  place: Place,
  folder: string,
  { formats, variant }: { formats: readonly ModelFormat[]; variant?: string },
): Steps<Tier[]> {
  const listed = yield* wait(place.list(folder));
  // Beside its `actor`, verl saves the state of its data loader.
  const isVerlState = (name: string): boolean => name === "data.pt" && listed.folders.includes("actor");
  const isUnread = (name: string): boolean =>
    formats.some((format) => format.kind === "unread" && format.sniff("", name));
  const tiers: Tier[] = [];
  for (const members of Map.groupBy(formats.filter((format) => format.kind === "file"), ({ tier }) => tier).values()) {
    // A split model is known by its first part. No other numbered shard is a whole model.
    const isWhole = (name: string): boolean =>
      !modelOfShard(name) || members.some(({ split }) => split?.filesAmong([name])[0] === name);
    const all = members.some(isSafetensorsFormat)
      ? yield* withoutSideFiles(place, folder, yield* modelsIn(place, folder))
      : listed.files.filter((name) => members.some((format) => isNamedAs(name, format)) && !isUnread(name));
    const names = ofVariant(all, variant).filter((name) =>
      isWhole(name) && !isTrainingState(name) && !isVerlState(name)
    );
    if (names.length > 0) tiers.push({ formats: members, names });
  }
  return tiers;
}

/** The safetensors `names` without those that are small beside a usual checkpoint, such as a value head. */
function* withoutSideFiles(place: Place, folder: string, names: readonly string[]): Steps<readonly string[]> {
  if (names.length === 0 || names.some((name) => USUAL_STEM.test(name) || modelOfIndex(name))) return names;
  const { files } = yield* wait(place.list(folder));
  const pickles = files.filter((name) => USUAL_PICKLES.includes(modelOfShard(name) ?? name));
  if (pickles.length === 0) return names;
  let modelBytes = 0;
  for (const name of pickles) modelBytes += yield* sizeOf(place, place.within(folder, name));
  const large: string[] = [];
  for (const name of names) {
    if ((yield* sizeOf(place, place.within(folder, name))) >= LEAST_SHARE_OF_COPY * modelBytes) large.push(name);
  }
  return large;
}

function* sizeOf(place: Place, path: string): Steps<number> {
  const listing = yield* wait(place.open(path, noHeader, 1));
  listing.close?.();
  return listing.source.byteLength;
}

/** Whether a tier has a model that is named as those of transformers, diffusers or PEFT are. */
export function hasUsualStem({ names }: Tier): boolean {
  return names.some((name) => USUAL_STEM.test(name));
}

/** The first tier, unless it has only stray files and there is a usual model in safetensors. */
export function preferredOf(tiers: readonly Tier[]): Tier | undefined {
  const [first] = tiers;
  if (!first || hasUsualStem(first)) return first;
  return tiers.find((tier) => tier.formats.some(isSafetensorsFormat) && hasUsualStem(tier)) ?? first;
}

/** The name of the model in a tier of the folder at `path`. Throws if that is not clear. */
export function chooseInTier(path: string, { formats, names }: Tier): string {
  const byModel = new Map(names.map((name) => [modelOfShard(name) ?? name, name]));
  const usual = formats.flatMap(({ usualNames = [] }) => usualNames);
  return byModel.get(chooseAmong(path, [...byModel.keys()], usual)!)!;
}

/** Sentences on files that look like the model or a part of it, and are not read. */
export function* notesOnChoice(
  place: Place,
  folder: string,
  { name, tier, tiers }: { name: string; tier: Tier; tiers: readonly Tier[] },
): Steps<string[]> {
  const { files } = yield* wait(place.list(folder));
  const path = place.within(folder, name);
  const shown = quote(place.nameOf(path));
  const model = modelOfIndex(name) ?? name;
  const notes: string[] = [];
  const passedOver = tiers.flatMap(({ names }) => names).filter((other) => USUAL_STEM.test(other));
  if (!hasUsualStem(tier) && passedOver.length > 0) {
    notes.push(`Took ${shown}, and not ${quoteSome(passedOver)}. For another model, name its file.`);
  }
  if (model === name) {
    const hidden = files.filter((file) => modelOfIndex(file) === model);
    const note = `${shown} hides the index ${
      quoteSome(hidden)
    }, as it does in transformers. To use the shards, name the index.`;
    if (hidden.length > 0) return [...notes, note];
  }
  const numbered = files.filter((file) => modelOfShard(file) === model);
  const named = new Set(numbered.length > 0 && model !== name ? yield* wait(place.shardsNamedBy(path)) : []);
  const strays = numbered.filter((file) => !named.has(file));
  if (strays.length > 0) notes.push(`Did not read ${quoteSome(strays, 3)}: ${shown} does not name such a shard.`);
  return notes;
}

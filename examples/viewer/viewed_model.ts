// A model of any format, as the page shows it.
import {
  type AnyModel,
  type Blobs,
  type Inspection,
  inspectModel,
  type ListedTensor,
  type ModelSource,
  openModel,
  type Summary,
  type Wait,
  type WeightDescription,
  withoutOptionAdvice,
} from "../../src/browser.ts";
import { Activity } from "./activity.ts";
import { counted } from "./text.ts";

const { compare } = new Intl.Collator("en", { numeric: true });

/** One line of the list of tensors. */
export interface TensorRow {
  readonly name: string;
  /** Absent if it cannot be read. `problem` then says what it is. */
  readonly stored?: ListedTensor;
  readonly problem?: string;
  /** Set if it holds the codes of a quantized weight. */
  readonly weight?: WeightDescription;
  /** Whether it is a scale or the like. `owner` is the name of its weight, if the model has that. */
  readonly isCompanion?: boolean;
  readonly owner?: string;
}

export type MetadataEntry = readonly [key: string, value: string];

/** What reading a tensor downloads. */
export interface DownloadCost {
  /** Infinite if it may be the whole file. */
  readonly byteLength: number;
  readonly isLowerBound?: boolean;
}

/** Where some numbers can be read: a model or a selection, and their name in it. */
export interface TensorReference {
  readonly source: ModelSource;
  readonly name: string;
}

export interface ViewedModel extends Pick<Summary, "totals" | "dtypes"> {
  readonly name: string;
  readonly format: string;
  readonly notes: readonly string[];
  readonly rows: readonly TensorRow[];
  readonly metadata: readonly MetadataEntry[];
  /** Gives `undefined` if nothing must be downloaded. */
  costOf(row: TensorRow): DownloadCost | undefined;
  /** The values of a tensor. Those of a quantized weight are decoded. */
  valuesOf(row: TensorRow, signal: AbortSignal): Promise<TensorReference>;
  /** The stored codes of a quantized weight. */
  codesOf(row: TensorRow): TensorReference;
}

export async function openViewed(input: Blobs | string, given: string, signal: AbortSignal): Promise<ViewedModel> {
  let ignoresRanges = false;
  function onWait(wait: Wait): void {
    ignoresRanges ||= wait.kind === "no-ranges" && !wait.path.endsWith(".json");
    Activity.current?.showWait(wait);
  }
  const options = { skipUnsupported: true, onWait };
  const model = await openModel(input, { ...options, signal });
  const inspection = inspectModel(model);
  const isLocal = typeof input !== "string" || input.startsWith("blob:");
  // Blocks that no dtype can hold, such as GGUF's, are in a model only if it is opened to decode them.
  let decoded: AnyModel | undefined;
  return {
    name: typeof input === "string" ? given : fileNamesOf(model) ?? given,
    format: model.summary.format,
    totals: inspection.totals,
    dtypes: inspection.dtypes,
    notes: [
      ...notesOf(model),
      ...undecodableNotes(inspection, { isLocal }),
      ...ignoresRanges ? ["This server ignores ranges, so reaching a tensor downloads all that comes before it."] : [],
    ],
    rows: rowsOf(inspection),
    metadata: metadataOf(model, inspection),
    costOf: (row) => isLocal ? undefined : costOf(model, row, ignoresRanges),
    codesOf: ({ name }) => ({ source: model, name }),
    async valuesOf({ name, weight, problem }, signal) {
      if (model.has(name)) return weight ? dequantized(model, name) : { source: model, name };
      if (weight) decoded ??= await openModel(input, { ...options, dequantize: true, signal });
      if (decoded?.has(name)) return { source: decoded, name };
      const what = problem ?? model.summary.skipped.find(({ path }) => path === name)!.what;
      throw new Error(`Its values cannot be shown. It is ${what}.`);
    },
  };
}

/** Selecting a weight takes its companions along, and dequantizing turns them all into one tensor. */
function dequantized(model: ModelSource, codes: string): TensorReference {
  const source = model.select({ names: [codes] }).select({ dequantize: true });
  const [name] = source.keys();
  return { source, name };
}

function rowsOf({ tensors, weights, companions, unread }: Inspection): TensorRow[] {
  const readable = tensors.map((stored) => {
    const { name } = stored;
    return { name, stored, weight: weights.get(name), isCompanion: companions.has(name), owner: companions.get(name) };
  });
  return [...readable, ...unread.map(({ path, what }) => ({ name: path, problem: what }))];
}

function notesOf({ summary }: AnyModel): string[] {
  const { prefix, wrapperPrefix = "" } = summary;
  const notes = summary.notes.map(withoutOptionAdvice).filter((note) => note !== "");
  const dropped = (prefix ? `${prefix}.` : "") + wrapperPrefix;
  if (dropped) notes.push(`In the file, every name starts with "${dropped}".`);
  return notes;
}

function undecodableNotes({ weights }: Inspection, { isLocal }: { isLocal: boolean }): string[] {
  const obstacles = [...weights.values()].flatMap(({ obstacle }) => obstacle ?? []);
  if (obstacles.length === 0) return [];
  const reason = withoutOptionAdvice(`${obstacles[0]}.`);
  const advice = isLocal && reason.includes("config.json")
    ? " A page sees only the files that it is given, so drop the folder, or choose config.json along with the weights."
    : "";
  const lead = obstacles.length === 1 ? ":" : ". For the first,";
  return [`The values of ${counted(obstacles.length, "weight")} cannot be shown${lead} ${reason}${advice}`];
}

function costOf(
  model: AnyModel,
  { name, stored, weight }: TensorRow,
  ignoresRanges: boolean,
): DownloadCost | undefined {
  if (!stored?.byteLength) return undefined;
  if (!model.has(name)) return { byteLength: ignoresRanges ? Infinity : stored.byteLength };
  const companions = weight && weight.obstacle === undefined ? weight.companions : [];
  const infos = [name, ...companions].map((each) => model.info(each));
  if (ignoresRanges) {
    return { byteLength: Math.max(...infos.map(({ byteOffset = Infinity, byteLength }) => byteOffset + byteLength)) };
  }
  return {
    byteLength: infos.reduce((sum, { byteLength }) => sum + byteLength, 0),
    // A tensor with no offset is no plain range of its file, but for example a member of an archive.
    isLowerBound: infos.some(({ byteOffset }) => byteOffset === undefined),
  };
}

/** The files that a model's tensors are in, unless they have no names. */
function fileNamesOf(model: AnyModel): string | undefined {
  const paths = new Set(model.keys().map((name) => model.info(name).path).filter((path) => path !== undefined));
  const [first] = [...paths].sort(compare);
  return paths.size > 1 ? `${first} and ${counted(paths.size - 1, "more file")}` : first;
}

/** What `inspect` explains, and then what the file itself says beside its tensors. */
function metadataOf({ summary: { gguf, others }, metadata }: AnyModel, { described }: Inspection): MetadataEntry[] {
  const explained = described.map(({ title, rows }): MetadataEntry => [
    title,
    rows.map(([label, value]) => `${label}: ${value}`).join("\n"),
  ]);
  const own = gguf
    ? Object.entries(gguf).map(([key, { value }]) => typedEntry(key, value))
    : Object.entries(metadata).sort(([a], [b]) => compare(a, b));
  return [...explained, ...own, ...others.map(({ path, what }): MetadataEntry => [path, what])];
}

function typedEntry(key: string, value: unknown): MetadataEntry {
  return Array.isArray(value) ? [`${key} (${counted(value.length, "item")})`, value.join(", ")] : [key, String(value)];
}

// ComfyUI says how each layer is quantized in a tensor of JSON, or in a list of layers in the metadata.
import { fetchingOf } from "../engine/source.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { membersOf } from "../format/json.ts";
import { quote } from "../format/text.ts";
import type { ListedFiles } from "../listing/listing.ts";
import { originOf, type Part, resolve, type Stored } from "../listing/part.ts";
import { readParts, readPartSync } from "../listing/read.ts";
import { firstLeafOf } from "../tensor/expression.ts";
import type { Weight } from "./grouping.ts";
import { moduleOf } from "./names.ts";
import { isSet } from "./settings.ts";

/** The metadata key of ComfyUI's list of layers. */
export const LAYERS_KEY = "_quantization_metadata";
/** Records: small tensors that describe a weight, such as ComfyUI's markers or the shape of a packed weight. */
const RECORD_NAME = /(?:comfy_quant|weight_shape|weight_format|bitsandbytes__\w+)$/;
const MAX_MARKER_BYTES = 2 ** 16;
/** The formats that are codes times a scale, with the dtype of their codes. */
const PLAIN_FORMATS: ReadonlyMap<unknown, string> = new Map([
  ["float8_e4m3fn", "F8_E4M3"],
  ["float8_e5m2", "F8_E5M2"],
  ["int8_tensorwise", "I8"],
]);
/** Settings that do not change the weight's values. */
const HARMLESS = ["format", "full_precision_matrix_mult", "convrot_groupsize"];

const fetched = new WeakMap<Stored, Uint8Array>();
const layerLists = new WeakMap<Metadata, Map<string, unknown>>();

function markerOf({ companions }: Weight<Stored>): Stored | undefined {
  return companions.find(({ tensor, role }) => role === "marker" && tensor.name.endsWith("comfy_quant"))?.tensor;
}

/** Fetches the records of a remote model or a blob in advance, since `select` is synchronous and needs their bytes. */
export async function fetchMarkers(
  catalog: ListedFiles,
  weights: Iterable<Weight<Stored>>,
  signal?: AbortSignal,
): Promise<void> {
  // Skip files on a server that ignores ranges, where this would download the whole model.
  const markers = [...weights].flatMap(({ companions }) => companions.map(({ tensor }) => tensor)).filter((tensor) =>
    RECORD_NAME.test(tensor.name) && tensor.byteLength <= MAX_MARKER_BYTES && !fetchingOf(tensor.source)?.sequential
  );
  if (markers.length === 0) return;
  const tensors = await readParts(new Map(markers.map((marker) => [marker.name, marker])), catalog, { signal });
  for (const marker of markers) fetched.set(marker, tensors.get(marker.name)!.bytes);
}

/** The bytes of a record, if they were fetched or can be read synchronously. */
export function readRecord(part: Part): Uint8Array | undefined {
  if (part.expression?.kind === "literal") return part.expression.bytes;
  const stored = originOf(part);
  const isAtHand = stored.byteLength <= MAX_MARKER_BYTES && !fetchingOf(stored.source)?.asyncOnly;
  // A checkpoint that was opened only to list its tensors has no data to read.
  if (firstLeafOf(resolve(stored)).source.byteLength === 0) return undefined;
  return fetched.get(stored) ?? (isAtHand ? readPartSync(stored.name, stored) : undefined);
}

/** The list of layers in `metadata`, by their keys. */
export function layersIn(metadata: Metadata): Map<string, unknown> {
  if (!layerLists.has(metadata)) layerLists.set(metadata, membersOf(membersOf(metadata[LAYERS_KEY]).get("layers")));
  return layerLists.get(metadata)!;
}

/** The key of a weight's layer in a list. The list may leave out a prefix, such as `model.diffusion_model.`. */
function layerKeyOf(name: string, layers: ReadonlyMap<string, unknown>): string | undefined {
  if (layers.size === 0) return undefined;
  const steps = moduleOf(name).slice(0, -1).split(".");
  return [0, 1, 2, 3].map((skip) => steps.slice(skip).join(".")).find((key) => layers.has(key));
}

/** What a weight's markers say, each as an object or its text. `undefined` stands for one that cannot be read. */
function statementsOf(weight: Weight<Stored>): unknown[] {
  const layers = layersIn(weight.codes.listing.metadata);
  const key = layerKeyOf(weight.codes.name, layers);
  const listed = key === undefined
    ? []
    : [layers.get(key)].map((format) => typeof format === "string" ? { format } : format);
  const marker = markerOf(weight);
  if (!marker) return listed;
  const bytes = readRecord(marker);
  return [...listed, bytes && new TextDecoder().decode(bytes)];
}

/** Whether ComfyUI's markers describe a weight, and if they show that its values are not codes times a scale, why. */
export function readMarkers(weight: Weight<Stored>): { isMarked: boolean; obstacle: string | undefined } {
  const { dtype } = weight.codes;
  const obstacles = statementsOf(weight).map(membersOf).map((settings) => {
    const format = settings.get("format");
    const more = settings.entries().find(([key, value]) => !HARMLESS.includes(key) && isSet(value));
    if (format === undefined) return "its marker cannot be read here";
    if (PLAIN_FORMATS.get(format) !== dtype) return `its marker gives ComfyUI's format ${quote(String(format))}`;
    if (more) return `its marker has ${quote(more[0])}, so scaling alone does not give its values`;
  });
  return { isMarked: obstacles.length > 0, obstacle: obstacles.find(Boolean) };
}

/** Reduces the list of layers in `metadata` to the weights in `names`, which maps stored names to new ones. */
export function withLayersOf(metadata: Metadata, names: ReadonlyMap<string, string>): Metadata {
  const layers = layersIn(metadata);
  const kept = new Map<string, unknown>();
  for (const [stored, name] of names) {
    const key = layerKeyOf(stored, layers);
    if (key !== undefined) kept.set(name === stored ? key : moduleOf(name).slice(0, -1), layers.get(key));
  }
  return withLayerList(metadata, kept);
}

/** `metadata` with `layers` as its list. */
export function withLayerList(metadata: Metadata, layers: ReadonlyMap<string, unknown>): Metadata {
  const old = layersIn(metadata);
  if (layers.size === old.size && layers.entries().every(([key, layer]) => old.get(key) === layer)) return metadata;
  const record = { ...Object.fromEntries(membersOf(metadata[LAYERS_KEY])), layers: Object.fromEntries(layers) };
  return toMetadata(Object.entries({ ...metadata, [LAYERS_KEY]: JSON.stringify(record) }));
}

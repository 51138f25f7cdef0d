// ComfyUI says how each layer is quantized in a tensor of JSON, or in a list of layers in the metadata.
import { fetchingOf } from "../engine/source.ts";
import type { Dtype } from "../format/dtype.ts";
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
/** The formats, with the dtype of their codes. */
const CODE_DTYPES: ReadonlyMap<unknown, Dtype> = new Map([
  ["float8_e4m3fn", "F8_E4M3"],
  ["float8_e5m2", "F8_E5M2"],
  ["int8_tensorwise", "I8"],
  ["nvfp4", "U8"],
  ["mxfp8", "F8_E4M3"],
  ["convrot_w4a4", "I8"],
]);
/** The settings that are read here, or that do not change the weight's values. */
const KNOWN_SETTING =
  /^(?:format|params|convrot(?:_groupsize)?|orig_(?:shape|dtype)|full_precision_matrix_mult|linear_dtype|num_experts|per_row|group_size)$/;
const DEFAULT_ROTATION_SIZE = 256;

/** What ComfyUI's markers say of a weight. */
export interface LayerMarker {
  readonly format: string;
  /** How many columns are rotated together, if any are. */
  readonly rotationSize: number | undefined;
  /** The shape from before padding, which only some tools record. */
  readonly shape: unknown;
  /** Whether the values are simply codes times a scale. */
  readonly isPlain: boolean;
}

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

/** What ComfyUI's markers say of a weight, the reason why that is not understood, or `undefined` if it has none. */
export function readMarkers(weight: Weight<Stored>): LayerMarker | string | undefined {
  const markers = statementsOf(weight).map((statement) => parseMarker(membersOf(statement), weight.codes.dtype));
  const [first, second = first] = markers;
  const isAgreed = JSON.stringify(first) === JSON.stringify(second);
  const obstacle = markers.find((marker) => typeof marker === "string");
  return obstacle ?? (isAgreed ? first : "its marker contradicts the list of layers in the metadata");
}

function parseMarker(outer: ReadonlyMap<string, unknown>, dtype: Dtype): LayerMarker | string {
  const settings = new Map([...membersOf(outer.get("params")), ...outer]);
  const format = outer.get("format");
  const unknown = settings.entries().find(([key, value]) => !KNOWN_SETTING.test(key) && isSet(value));
  if (typeof format !== "string") return "its marker cannot be read here";
  if (CODE_DTYPES.get(format) !== dtype) return `its marker gives ComfyUI's format ${quote(format)}`;
  if (unknown) return `its marker has ${quote(unknown[0])}, which is not known here`;
  const isRotated = format === "convrot_w4a4" || isSet(settings.get("convrot"));
  if (isRotated && dtype !== "I8") return `its marker has "convrot", which ComfyUI's ${format} has not`;
  return {
    format,
    rotationSize: isRotated ? Number(settings.get("convrot_groupsize") ?? DEFAULT_ROTATION_SIZE) : undefined,
    shape: settings.get("orig_shape"),
    isPlain: !isRotated && !["nvfp4", "mxfp8"].includes(format),
  };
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

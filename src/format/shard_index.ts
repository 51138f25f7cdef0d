import { Fault, UsageRangeError } from "./errors.ts";
import type { Declared } from "./header_writer.ts";
import { CLOSE_OBJECT, JsonScanner, OPEN_OBJECT, QUOTE } from "./json_scanner.ts";
import { compareUtf8, quote, TextBuilder } from "./text.ts";

/** What follows a model's file name in the name of its index. */
export const INDEX_SUFFIX = ".index.json";
/** The usual ending of a file's name. */
export const EXTENSION = ".safetensors";
/** Indexes of 60 MB exist; this bounds what a wrong file can cost. */
export const MAX_INDEX_BYTES = 400_000_000;

/** UTF-8's byte-order mark, in a form that can be compared with `String(bytes)`. */
export const BYTE_ORDER_MARK: string = String([0xef, 0xbb, 0xbf]);
const NUMBERING = /-\d{5,}-of-\d{5,}/;
const UNITS: Readonly<Record<string, number>> = { "": 0, K: 1, M: 2, G: 3, T: 4 };

/** What the loaders look for unless told otherwise. */
export const USUAL_NAMES: readonly string[] = ["model", "diffusion_pytorch_model", "adapter_model"].map((stem) =>
  stem + EXTENSION
);
/** A variant such as `fp16` comes before `.json`, or in older diffusers before `.index`. */
const INDEX_NAME = /^(.*)\.safetensors(?:\.index(\.[^.]+)?|(\.[^.]+)\.index)\.json$/s;
/** The stems that some loader looks for, with a variant or without. */
const LOADED_NAME = /^(model|diffusion_pytorch_model|adapter_model|consolidated)(\.[^.]+)?\.safetensors$/;

/** Whether `path` is taken for a shard index. */
export function isIndexPath(path: string): boolean {
  return path.endsWith(".json") && path.split(/[/\\]/).at(-1)!.includes("index");
}

/** The name that the model of an index would have as one file, or `undefined` if `name` is not an index's. */
export function modelOfIndex(name: string): string | undefined {
  const match = name.endsWith(".json") && INDEX_NAME.exec(name);
  return match ? match[1] + (match[2] ?? match[3] ?? "") + EXTENSION : undefined;
}

/** The name that loaders expect for the index of the model called `name`. */
export function indexOfModel(name: string): string {
  const [, stem, variant] = LOADED_NAME.exec(name) ?? [];
  return variant ? `${stem}${EXTENSION}.index${variant}.json` : name + INDEX_SUFFIX;
}

/** What a copy of the model in the file `name` must be called in a folder for the same library to load it. */
export function usualNameOf(name: string): string {
  const converted = name.replace(/^pytorch_model(?=[.-])/, "model").replace(/\.bin(?=$|\.)/, EXTENSION);
  const own = modelOfIndex(converted) ?? modelOfShard(converted)?.replace(EXTENSION + EXTENSION, EXTENSION) ??
    converted;
  return LOADED_NAME.test(own)
    ? own
    : USUAL_NAMES.find((usual) => usual === name.split(".")[0] + EXTENSION) ?? USUAL_NAMES[0];
}

/** The name that Hugging Face gives to shard `index` (from 0) of the model called `fileName`. */
export function shardName(fileName: string, index: number, count: number): string {
  const pad = (value: number): string => String(value).padStart(5, "0");
  return `${fileName.slice(0, -EXTENSION.length)}-${pad(index + 1)}-of-${pad(count)}${EXTENSION}`;
}

/** The name of the model that a numbered shard belongs to, or `undefined` for another name. */
export function modelOfShard(fileName: string): string | undefined {
  return NUMBERING.test(fileName) ? fileName.replace(NUMBERING, "") : undefined;
}

/** Reads an index's `weight_map`: the shard's path for each tensor name. Without `bytes`, it was too long. Throws a `Fault`. */
export function parseIndex(bytes: Uint8Array | undefined): Map<string, string> {
  const weightMap = new Map<string, string>();
  scanIndex(bytes, (name, shard) => {
    if (weightMap.size === weightMap.set(name, shard).size) throw invalid(`it lists ${quote(name)} more than once`);
  });
  return weightMap;
}

/** The shards that an index names, as it spells them. Throws a `Fault`. */
export function shardsOfIndex(bytes: Uint8Array | undefined): string[] {
  const shards = new Set<string>();
  scanIndex(bytes, (_, shard) => shards.add(shard));
  return [...shards];
}

function scanIndex(bytes: Uint8Array | undefined, onRow: (name: string, shard: string) => void): void {
  if (!bytes) throw new Fault("invalid-index", `it has more than the ${MAX_INDEX_BYTES} bytes that an index may have.`);
  const json = new JsonScanner(bytes.subarray(String(bytes.subarray(0, 3)) === BYTE_ORDER_MARK ? 3 : 0), {
    nonFinite: true,
  });
  let hasMap = false;
  try {
    json.expect(OPEN_OBJECT);
    for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
      if (json.key() !== "weight_map") json.skip(1);
      else if (hasMap) throw invalid('it has more than one "weight_map"');
      else {
        scanWeightMap(json, onRow);
        hasMap = true;
      }
    }
    if (json.peek() >= 0) throw json.unexpected("the end");
  } catch (error) {
    if (!(error instanceof Fault) || error.code === "invalid-index") throw error;
    throw invalid(`it is not a JSON object in UTF-8: found ${json.found()} at byte ${json.position}`);
  }
  if (!hasMap) throw invalid('it has no "weight_map"');
}

function scanWeightMap(json: JsonScanner, onRow: (name: string, shard: string) => void): void {
  if (!json.take(OPEN_OBJECT)) throw invalid('its "weight_map" is not an object');
  let checked: string | undefined;
  for (let more = !json.take(CLOSE_OBJECT); more; more = json.more(CLOSE_OBJECT)) {
    const name = json.key();
    if (json.peek() !== QUOTE) throw invalid(`the shard of ${quote(name)} is not a string`);
    const shard = json.string();
    if (shard !== checked) {
      if (!staysInside(shard)) throw invalid(`the shard ${quote(shard)} is not a path inside the model's folder`);
      checked = shard;
    }
    onRow(name, checked);
  }
}

/** Whether a relative path stays inside its folder on every platform. Windows may read `.. ` as `..`. */
export function staysInside(path: string): boolean {
  return !/[:\0]/.test(path) && path.split(/[/\\]/).every((step) => !/^(?:\.\.[. ]*)?$/.test(step));
}

function invalid(detail: string): Fault {
  return new Fault("invalid-index", `${detail}. Download the index again, or correct it.`);
}

/** Writes the index of `shards`, each a file name with its tensors, in the form that transformers uses. */
export function encodeIndex(shards: readonly (readonly [string, readonly Declared[]])[]): Uint8Array {
  const names: string[] = [];
  const files: string[] = [];
  const json = new TextBuilder();
  let total = 0;
  for (const [file, tensors] of shards) {
    const quoted = JSON.stringify(file);
    for (const { name, byteLength } of tensors) {
      names.push(name);
      files.push(quoted);
      total += byteLength;
    }
  }
  json.add(`{\n  "metadata": {\n    "total_size": ${total}\n  },\n  "weight_map": {\n`);
  names.map((_, row) => row).sort((a, b) => compareUtf8(names[a], names[b]))
    .forEach((row, i) => json.add(`${i > 0 ? ",\n" : ""}    ${JSON.stringify(names[row])}: ${files[row]}`));
  json.add("\n  }\n}\n");
  return json.bytes;
}

/** Cuts `tensors`, in order, into groups of at most `maxBytes`. A larger tensor stands alone. */
export function groupIntoShards<T extends { readonly byteLength: number }>(
  tensors: readonly T[],
  maxBytes: number,
): T[][] {
  const shards: T[][] = [[]];
  let used = 0;
  for (const tensor of tensors) {
    if (used > 0 && tensor.byteLength > 0 && used + tensor.byteLength > maxBytes) {
      shards.push([]);
      used = 0;
    }
    shards.at(-1)!.push(tensor);
    used += tensor.byteLength;
  }
  return shards;
}

/** Reads a number of bytes, or a size such as `5GB` (decimal, as on Hugging Face) or `512MiB` (binary). */
export function parseSize(size: number | string): number {
  const [, digits, unit = "", binary] = /^(\d+(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?$/.exec(String(size).toUpperCase()) ?? [];
  const bytes = typeof size === "number" ? size : Math.round(Number(digits) * (binary ? 1024 : 1000) ** UNITS[unit]);
  if (bytes >= 1) return bytes;
  throw new UsageRangeError(
    `${quote(String(size))} is not a size: give a number of bytes, or a size such as 5GB or 512MiB.`,
  );
}

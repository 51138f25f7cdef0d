// The files of a tokenizer, and the faults that name them.
import { Fault } from "../../../format/errors.ts";
import { parsePythonJson } from "../../../format/json.ts";
import { corrupt } from "../../../formats/faults.ts";

/** The files of a model's folder, by their paths inside it. */
export interface TokenizerSource {
  readonly names: readonly string[];
  /** Resolves to `undefined` if there is no such file. */
  read(name: string): Promise<Uint8Array | undefined>;
}

/** The members of a JSON object. */
export type Settings = ReadonlyMap<string, unknown>;

const decoder = new TextDecoder("utf-8", { fatal: true });

/** The fault for a file that its own library would not load. */
export function damaged(name: string, detail: string): Fault {
  return corrupt(`its ${name} is damaged: ${detail}`);
}

/** The fault for a tokenizer that llama.cpp would not run as it should. */
export function refused(detail: string): Fault {
  return new Fault("unsupported-job", `${detail}.`);
}

/** The members of `value` if it is an object. Unlike with `membersOf`, a string is never taken for JSON. */
export function settingsOf(value: unknown): Settings {
  return new Map(typeof value === "object" && value !== null ? Object.entries(value) : []);
}

/** The items of `value` if it is an array. */
export function itemsOf(value: unknown): readonly unknown[] {
  return Array.isArray(value) ? value : [];
}

export function isTokenId(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

export function decodeText(name: string, bytes: Uint8Array): string {
  try {
    return decoder.decode(bytes);
  } catch {
    throw damaged(name, "it is not UTF-8");
  }
}

export async function readText(source: TokenizerSource, name: string): Promise<string | undefined> {
  const bytes = await source.read(name);
  return bytes && decodeText(name, bytes);
}

/** The members of a JSON file. One that is absent has none. */
export async function readSettings(source: TokenizerSource, name: string): Promise<Settings> {
  const text = await readText(source, name) ?? "{}";
  if (!/^\s*\{/.test(text)) throw damaged(name, "it is not a JSON object");
  try {
    return settingsOf(parsePythonJson(text));
  } catch {
    throw damaged(name, "it is not valid JSON");
  }
}

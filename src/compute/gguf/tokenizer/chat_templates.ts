// The chat templates of a model.
import { TOKENIZER_CONFIG } from "./added_tokens.ts";
import { damaged, readSettings, readText, type Settings, settingsOf, type TokenizerSource } from "./source.ts";

export const DEFAULT_TEMPLATE = "default";
const PROCESSOR_TEMPLATE = "chat_template.json";

/** The templates by their names, with `_` for whatever is no letter or digit. `config` is tokenizer_config.json. */
export async function chatTemplatesOf(source: TokenizerSource, config: Settings): Promise<Map<string, string>> {
  // Python reads any line ending as a line feed.
  const readTemplate = async (path: string) => (await readText(source, path))?.replace(/\r\n?/g, "\n");
  const main = await readTemplate("chat_template.jinja");
  const named = main === undefined ? await listedTemplates(source, config) : [[DEFAULT_TEMPLATE, main]];
  for (const path of source.names.toSorted()) {
    const name = /^additional_chat_templates\/([^/]+)\.jinja$/.exec(path)?.[1];
    if (name) named.push([name, await readTemplate(path) ?? ""]);
  }
  const present = named.filter(([name, template]) => name && template);
  return new Map(present.map(([name, template]) => [name.replace(/[^A-Za-z0-9]/gu, "_"), template]));
}

/** The names and templates that a JSON file has. */
async function listedTemplates(source: TokenizerSource, config: Settings): Promise<string[][]> {
  const ofProcessor = (await readSettings(source, PROCESSOR_TEMPLATE)).get("chat_template");
  const value = ofProcessor ?? config.get("chat_template") ?? [];
  if (typeof value === "string") return [[DEFAULT_TEMPLATE, value]];
  const pairs: unknown[][] = Array.isArray(value)
    ? value.map(settingsOf).map((item) => [item.get("name"), item.get("template")])
    : Array.from(settingsOf(value));
  if (typeof value === "object" && pairs.flat().every((text) => typeof text === "string")) return pairs as string[][];
  throw damaged(ofProcessor ? PROCESSOR_TEMPLATE : TOKENIZER_CONFIG, "a chat template is not a text");
}

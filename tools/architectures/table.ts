import { writeFileSync } from "node:fs";
import { EMPTY_ROW, type ModelTypeRow, type RowDifference } from "../../src/architectures/row.ts";

const PATH = "src/architectures/model_types.ts";
/** Types that many others copy. They come first, so that rows name them and not one of their copies. */
const FIRST = ["llama", "bert", "bart", "t5", "vit", "wav2vec2", "mixtral", "qwen3_moe", "deepseek_v3", "llava"];

function differenceOf(row: ModelTypeRow, base: ModelTypeRow): Partial<ModelTypeRow> {
  const keys = Object.keys(EMPTY_ROW) as (keyof ModelTypeRow)[];
  const differing = keys.filter((key) => JSON.stringify(row[key]) !== JSON.stringify(base[key]));
  return Object.fromEntries(differing.map((key) => [key, row[key]]));
}

/** Writes the table. Each row names the earlier one from which it differs least. */
export function writeTable(rows: ReadonlyMap<string, ModelTypeRow>, versions: Record<string, string>): void {
  const texts = new Map<string, string>();
  for (const type of new Set([...FIRST.filter((type) => rows.has(type)), ...rows.keys()])) {
    const row = rows.get(type)!;
    const forms: RowDifference[] = [
      differenceOf(row, EMPTY_ROW),
      ...texts.keys().map((like) => ({ like, ...differenceOf(row, rows.get(like)!) })),
    ];
    const lengthOf = (form: RowDifference): number => JSON.stringify({ ...form, like: Boolean(form.like) }).length;
    texts.set(type, JSON.stringify(forms.reduce((best, form) => lengthOf(form) < lengthOf(best) ? form : best)));
  }
  const lines = [
    "// deno-fmt-ignore-file",
    "// Made by `deno task architectures`. Do not edit. row.ts says what the fields mean.",
    'import type { RowDifference } from "./row.ts";',
    "",
    "/** The versions of the loaders that were tried. */",
    `export const VERSIONS: Readonly<Record<string, string>> = ${JSON.stringify(versions)};`,
    "",
    "/** By the `model_type` of a configuration. */",
    "export const MODEL_TYPES: Readonly<Record<string, RowDifference>> = {",
    ...Array.from(rows.keys(), (type) => `  ${JSON.stringify(type)}: ${texts.get(type)},`),
    "};",
  ];
  writeFileSync(PATH, `${lines.join("\n")}\n`);
}

import { explain, Fault, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { escapeText } from "../format/text.ts";
import { toPath } from "../io/files/paths.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { checkSyntax, isTensor } from "../schema/syntax.ts";
import type { Schema } from "../schema/types.ts";
import { checkNotOfModel, writeSmallFile } from "../write/commit/small_file.ts";
import { readJson } from "./json_file.ts";
import { compareNames } from "./name_order.ts";

/** Deeper steps stay together in one key. */
const MAX_DEPTH = 24;

/** The schema that a model fits exactly, with equal numbered layers as a repeat. Put names where lengths may vary. */
export function schemaOf(model: ModelSource): Schema {
  const leafOf = (name: string): Schema => {
    const { dtype, shape } = model.info(name);
    return { dtype, shape };
  };
  return groupOf([...contentsOf(model).parts.keys()].sort(compareNames), { start: 0, depth: 0, leafOf });
}

/** The schema of `names`, which share their first `depth` steps. Those end at the index `start`. */
function groupOf(
  names: readonly string[],
  { start, depth, leafOf }: { start: number; depth: number; leafOf(name: string): Schema },
): Schema {
  const branches = Map.groupBy(names, (name) => {
    const end = depth < MAX_DEPTH ? name.indexOf(".", start) : -1;
    return name.slice(start, end < 0 ? undefined : end);
  });
  const isNumbered = branches.size > 1 && [...branches.keys()].every((step, i) => step === String(i));
  const parts = [...branches].flatMap(([step, some]): [string, Schema][] => {
    // If `a.b` is a tensor and `a.b.c` is too, `b` cannot be a group, so the rest of each name stays in one key.
    const isFlat = some.some(({ length }) => length === start + step.length) || (some.length === 1 && !isNumbered);
    if (isFlat) return some.map((name) => [name.slice(start), leafOf(name)]);
    return [[step, groupOf(some, { start: start + step.length + 1, depth: depth + 1, leafOf })]];
  });
  const first = isNumbered && parts.length === branches.size && JSON.stringify(parts[0][1]);
  if (first && parts.every(([, part]) => JSON.stringify(part) === first)) {
    return { $repeat: parts.length, $each: parts[0][1] };
  }
  return Object.fromEntries(parts.map(([key, part]) => [key.replace(/^\$/, "$$$$"), part]));
}

/** The lines of a schema's file, with one for each tensor: JSON, or a TypeScript module that exports it. */
export function formatSchema(schema: Schema, options: { readonly typescript?: boolean } = {}): string[] {
  checkOptions("formatSchema()", options, { typescript: true });
  const { typescript = false } = options;
  const literal = (value: unknown): string => escapeText(JSON.stringify(value));
  function keyOf(key: string): string {
    if (!typescript) return literal(key);
    // In an object literal, a plain `__proto__` would set the prototype.
    if (key === "__proto__") return `[${literal(key)}]`;
    return /^[A-Za-z_$][\w$]*$/.test(key) ? key : literal(key);
  }
  const inline = (value: unknown): string =>
    Array.isArray(value) ? `[${value.map(literal).join(", ")}]` : literal(value);
  const lines = typescript ? ['import { defineSchema } from "@tensorfile/tensorfile/core";', ""] : [];

  function add(node: unknown, { before, after, indent }: { before: string; after: string; indent: string }): void {
    const entries = typeof node === "object" && node !== null ? Object.entries(node) : undefined;
    if (!entries || isTensor(node as Schema)) {
      const text = entries
        ? `{ ${entries.map(([key, value]) => `${keyOf(key)}: ${inline(value)}`).join(", ")} }`
        : inline(node);
      return void lines.push(indent + before + text + after);
    }
    lines.push(`${indent}${before}{`);
    for (const [i, [key, part]] of entries.entries()) {
      add(part, {
        before: `${keyOf(key)}: `,
        after: typescript || i < entries.length - 1 ? "," : "",
        indent: `${indent}  `,
      });
    }
    lines.push(`${indent}}${after}`);
  }
  add(schema, { before: typescript ? "export default defineSchema(" : "", after: typescript ? ");" : "", indent: "" });
  return lines;
}

/** Writes a schema to a file, which appears whole or not at all. A name that ends in `.ts` gets TypeScript. */
export async function writeSchema(
  path: string,
  schema: Schema,
  options: { readonly overwrite?: boolean } = {},
): Promise<void> {
  checkOptions("writeSchema()", options, { overwrite: true });
  const { overwrite = true } = options;
  const text = `${formatSchema(schema, { typescript: path.endsWith(".ts") }).join("\n")}\n`;
  checkNotOfModel(path);
  await writeSmallFile(path, new TextEncoder().encode(text), { overwrite });
}

/** Reads a schema from a JSON file. Throws `invalid-schema`. */
export function readSchema(path: string): Schema {
  path = toPath(path);
  try {
    const schema = readJson(path, "invalid-schema");
    checkSyntax(schema);
    return schema;
  } catch (error) {
    const fault = error instanceof UsageError ? new Fault("invalid-schema", error.message.replace(/^T/, "t")) : error;
    throw explain("read", fault, path);
  }
}

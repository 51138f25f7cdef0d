// A schema as a file of JSON or TypeScript.
import { explain, Fault, UsageError } from "../format/errors.ts";
import { checkOptions } from "../format/options.ts";
import { escapeText } from "../format/text.ts";
import { toPath } from "../io/files/paths.ts";
import { checkSyntax, isTensor } from "../schema/syntax.ts";
import type { Schema } from "../schema/types.ts";
import { checkNotOfModel, writeSmallFile } from "../write/commit/small_file.ts";
import { readJson } from "./json_file.ts";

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

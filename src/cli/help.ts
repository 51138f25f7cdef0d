import { type CommandUsage, COMMON_OPTIONS } from "./arguments.ts";
import { table } from "./text.ts";

/** The `--help` of the command `name`. */
export function helpOf(name: string, { summary, operands, options, details, examples }: CommandUsage): string[] {
  const rows = Object.entries({ ...options, ...COMMON_OPTIONS })
    .map(([long, { short, value, help }]) => [`  ${short ? `-${short},` : "   "} --${long} ${value ?? ""}`, help]);
  return [
    ["Usage: tensorfile", name, ...operands, "[options]"].join(" "),
    "",
    `${summary}.`,
    "",
    ...table(rows),
    "",
    ...details ? [...details, ""] : [],
    examples.length > 1 ? "Examples:" : "Example:",
    ...examples.map((example) => `  tensorfile ${name} ${example}`),
  ];
}

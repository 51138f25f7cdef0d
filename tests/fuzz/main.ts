// deno task fuzz [--cases 1000000] [--first 0] [TARGET...]
import process from "node:process";
import { parseArgs } from "node:util";
import { fuzz, fuzzAgainstReference } from "./run.ts";
import { TARGETS } from "./targets.ts";

const { values, positionals } = parseArgs({
  options: { cases: { type: "string", default: "1000000" }, first: { type: "string", default: "0" } },
  allowPositionals: true,
});
const range = { first: Number(values.first), cases: Number(values.cases) };
for (const name of positionals.length > 0 ? positionals : [...Object.keys(TARGETS), "reference"]) {
  const { outcomes, failures } = name === "reference" ? fuzzAgainstReference(range) : await fuzz(name, range);
  console.log([`${name}: ${JSON.stringify(outcomes)}`, ...failures].join("\n"));
  if (failures.length > 0) process.exitCode = 1;
}

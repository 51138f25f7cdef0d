import { writeFileSync } from "node:fs";
import { exceptionsIn, type LoadTrials, type ModelTypeRow } from "../../src/architectures/row.ts";
import { LOADER_SCHEMES } from "../../src/compute/quantize/schemes.ts";

const PATH = "docs/model-types.md";

/** A loader's letter for a scheme, in lower case if it leaves some of the layers that are taken by default. */
function markOf(
  row: ModelTypeRow,
  { trials, letter }: { trials: LoadTrials | null; letter: string },
  scheme: string,
): string {
  const exceptions = exceptionsIn(trials, scheme);
  if (!exceptions) return "";
  const isLeft = (template: string): boolean => exceptions.includes(template);
  if (letter === "T" && row.expertLayout === "joined" && row.experts.some(isLeft)) return "";
  const usual = [...row.linear, ...row.experts];
  if (usual.every(isLeft)) return "";
  return usual.some(isLeft) ? letter.toLowerCase() : letter;
}

function cellsOf(row: ModelTypeRow): string[] {
  const loaders = [{ trials: row.transformers, letter: "T" }, { trials: row.vllm, letter: "V" }];
  return LOADER_SCHEMES.map((scheme) => loaders.map((loader) => markOf(row, loader, scheme)).join(" ").trim());
}

/** The page of the manual that says which types work with which scheme and loader. */
export function pageOf(rows: ReadonlyMap<string, ModelTypeRow>, versions: Readonly<Record<string, string>>): string {
  const { working = [], refused = [] } = Object.groupBy(
    rows.keys(),
    (type) => cellsOf(rows.get(type)!).some(Boolean) ? "working" : "refused",
  );
  const lineOf = (cells: readonly string[]): string => `| ${cells.join(" | ")} |`;
  const listOf = (types: readonly string[]): string => types.map((type) => `\`${type}\``).join(", ");
  const alike = [...Map.groupBy(working, (type) => cellsOf(rows.get(type)!).join()).values()];
  const lines = alike.sort((a, b) => b.length - a.length).map((types) => {
    const names = types.map((type) => `\`${type}\`${rows.get(type)!.wasRun ? "" : "\\*"}`);
    return lineOf([...cellsOf(rows.get(types[0])!), names.join(", ")]);
  });
  return `<!-- deno-fmt-ignore-file -->
<!-- Made by \`deno task architectures\`. Do not edit. -->
# Model types

Which [schemes](computing.md#quantize) load for each \`model_type\`, in transformers ${versions.transformers} with compressed-tensors ${
    versions["compressed-tensors"]
  },
and in vLLM ${versions.vllm}. A tiny model of each type was [quantized and loaded](architecture.md#the-table-of-model-types), on a CPU.

| Mark | Means |
| --- | --- |
| T | transformers loaded it, with the right weights and outputs |
| V | vLLM's own class filled all its parameters from it. No model was run there. Without a T, pass \`--for vllm\` |
| t, v | The same, with some linear layers or the experts left unquantized. The report names them |
| * | The tiny model could not be run, so only its weights were compared |

A cell with no V says nothing against vLLM: it has no class for many types, and does not take the tiny models of others.
Types with the same marks share a row.

${lineOf([...LOADER_SCHEMES, "Types"])}
${lineOf([...LOADER_SCHEMES, "Types"].map(() => "---"))}
${lines.join("\n")}

## Refused

These have no linear layers in numbered blocks, or none loaded quantized, or no tiny model of them could be built:

${listOf(refused)}
`;
}

/** Writes that page. */
export function writePage(rows: ReadonlyMap<string, ModelTypeRow>, versions: Readonly<Record<string, string>>): void {
  writeFileSync(PATH, pageOf(rows, versions));
}

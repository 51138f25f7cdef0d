// Generates the table of model types and its page in the manual. With types as arguments, it renews only their rows.
import { mkdtempSync, rmSync } from "node:fs";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import process from "node:process";
import { MODEL_TYPES } from "../../src/architectures/model_types.ts";
import { EMPTY_ROW, type ModelTypeRow, rowIn } from "../../src/architectures/row.ts";
import { trialsPython } from "../loaders.ts";
import { writePage } from "./page.ts";
import { Python, PythonError } from "./python.ts";
import { writeTable } from "./table.ts";
import { runTrials } from "./trials.ts";

/** The libraries never free the models that they have built, so a process is restarted after this many types. */
const TYPES_PER_PROCESS = 60;

/** vLLM has a process of its own, since importing it changes the classes of transformers. */
async function rowOf(type: string, [python, vllm]: readonly Python[], scratch: string): Promise<ModelTypeRow> {
  const examined = await python.call<{ row: Partial<ModelTypeRow>; count: number }>("examine", type);
  const row = { ...EMPTY_ROW, ...examined.row };
  const logged = new Set<string>();
  const logAs = (label: string) => (message: string): void => {
    const line = `  ${type} ${label}: ${message}`;
    const start = line.slice(0, 120);
    if (!logged.has(start)) console.log(line);
    logged.add(start);
  };
  const folders: string[] = [];
  const runs: boolean[] = [];
  for (let index = 0; index < examined.count; index++) {
    const folder = join(scratch, String(index));
    try {
      await python.call("save", type, index, folder);
      runs.push(await python.call<boolean>("open_in_transformers", type, folder));
      folders.push(folder);
    } catch (error) {
      if (!(error instanceof PythonError)) throw error;
      logAs(`sample ${index}`)(error.message);
    }
  }
  const subject = { type, row };
  const inTransformers = await runTrials(
    { ...subject, python, loader: "transformers", log: logAs("transformers") },
    folders,
  );

  const served: string[] = [];
  if (await vllm.call("is_in_vllm", row.modelClass)) {
    for (const folder of folders) {
      const fault = await vllm.faultOf("check_in_vllm", folder);
      if (fault) logAs("vllm unquantized")(fault);
      else served.push(folder);
    }
  }
  const inVllm = await runTrials({ ...subject, python: vllm, loader: "vllm", log: logAs("vllm") }, served);
  return {
    ...row,
    wasRun: runs.includes(true),
    transformers: inTransformers.trials,
    strictSchemes: inTransformers.strictSchemes,
    vllm: served.length > 0 ? inVllm.trials : null,
  };
}

async function work(program: string, queue: string[], rows: Map<string, ModelTypeRow>): Promise<void> {
  while (queue.length > 0) {
    using python = new Python(program);
    using vllm = new Python(program);
    for (let served = 0; served < TYPES_PER_PROCESS && queue.length > 0; served++) {
      const type = queue.shift()!;
      const scratch = mkdtempSync(join(tmpdir(), "tensorfile-"));
      const start = Date.now();
      const row = await rowOf(type, [python, vllm], scratch).catch((error) => {
        console.log(`  ${type} was not tried: ${error.message}`);
        return EMPTY_ROW;
      });
      rows.set(type, row);
      rmSync(scratch, { recursive: true });
      const [here, there] = [row.transformers, row.vllm ?? {}].map((trials) => Object.keys(trials).join(" ") || "none");
      console.log(`${type}, in ${Math.round((Date.now() - start) / 1000)} s: transformers ${here}; vLLM ${there}`);
    }
  }
}

const program = trialsPython();
using python = new Python(program);
const versions = await python.call<Record<string, string>>("versions");
const all = await python.call<string[]>("model_types");
const wanted = process.argv.slice(2);
const unknown = wanted.filter((type) => !all.includes(type));
if (unknown.length > 0) throw new Error(`transformers has no ${unknown.join(", ")}.`);

const kept = wanted.length > 0 ? Object.keys(MODEL_TYPES) : [];
const rows = new Map(kept.map((type) => [type, rowIn(MODEL_TYPES, type)!]));
const queue = wanted.length > 0 ? wanted : all;
await Promise.all(Array.from({ length: availableParallelism() }, () => work(program, queue, rows)));
const sorted = new Map([...rows.keys()].sort().map((type) => [type, rows.get(type)!]));
writeTable(sorted, versions);
writePage(sorted, versions);

// deno task bench [--only REGEX] [--runs N] [--suite NAME] [--against COMMIT] [--node] [--bare SCRIPT]
import { readFileSync, writeFileSync } from "node:fs";
import { cpus, release, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { chartOf } from "./chart.ts";
import { atEarlierCommit, type Benchmark, library, onNode, OURS, pairwise } from "./contenders.ts";
import { convertingBenchmark } from "./converting.ts";
import { cornerBenchmarks } from "./corners.ts";
import { engineBenchmarks } from "./engine.ts";
import { ggufBenchmarks } from "./gguf.ts";
import { BenchModel, treeAt } from "./inputs.ts";
import { limitBenchmarks } from "./limits.ts";
import { headerBenchmarks, loadingBenchmarks } from "./loading.ts";
import { measure, type Result, startContender } from "./measure.ts";
import { computingBenchmarks } from "./computing.ts";
import { mergingBenchmarks } from "./merging.ts";
import { modelBenchmarks } from "./models.ts";
import { remoteBenchmarks } from "./remote.ts";
import { digits, report } from "./report.ts";
import { signingBenchmarks } from "./signing.ts";
import { pairBenchmarks, tenfoldBenchmarks, transformingBenchmarks } from "./transforming.ts";

const { values } = parseArgs({
  options: {
    only: { type: "string", default: "" },
    runs: { type: "string", default: "5" },
    suite: { type: "string", default: "usual" },
    against: { type: "string" },
    node: { type: "boolean" },
    bare: { type: "string" },
  },
});
/** The release that the engine's targets are stated against. */
const RELEASED = "213f8b3";
const [big, real, many, huge] = ["1b", "real", "many", "7b"].map((name) => new BenchModel(name));
const SUITES: Record<string, () => Benchmark[]> = {
  usual: () => [
    ...headerBenchmarks(many),
    ...[big, real].flatMap(loadingBenchmarks),
    ...[big, real, many].flatMap(transformingBenchmarks),
  ],
  convert: () => [
    ...["pt", "legacy", "wide", "transposed"].map((form) => convertingBenchmark(big, form)),
    ...[real, many].map((model) => convertingBenchmark(model, "pt")),
  ],
  signing: () => [big, real].flatMap(signingBenchmarks),
  remote: () => remoteBenchmarks(big, real),
  headline: () =>
    [...loadingBenchmarks(big), ...transformingBenchmarks(big), ...signingBenchmarks(big)]
      .filter(({ title }) =>
        /^(read into owned memory, warm|read, BF16 to F32|one rank|stats|verify, whole)/.test(title)
      ),
  engine: () =>
    engineBenchmarks({ big, real, many }, { former: treeAt(values.against ?? RELEASED), bare: values.bare }),
  models: () => modelBenchmarks(big),
  computing: () => computingBenchmarks(big),
  merging: () => mergingBenchmarks(big),
  gguf: () => ggufBenchmarks(big),
  corners: cornerBenchmarks,
  limits: limitBenchmarks,
  pairs: () => pairBenchmarks(16),
  "short-pairs": () => pairBenchmarks(4),
  "7b": () => loadingBenchmarks(huge),
  tenfold: tenfoldBenchmarks,
};

/** Holds one model in three processes, and adds up their proportional shares of memory. */
async function reportSharing(model: BenchModel): Promise<void> {
  for (const { name, command } of library("hold", model.path)) {
    const holders = [1, 2, 3].map(() => startContender(command));
    const pss = (): number =>
      holders.reduce(
        (sum, { child }) =>
          sum + 1024 * Number(/Pss:\s+(\d+)/.exec(readFileSync(`/proc/${child.pid}/smaps_rollup`, "utf8"))![1]),
        0,
      );
    for (const { line } of holders) await line();
    for (const { child } of holders) child.stdin!.write("go\n");
    for (const { line } of holders) await line();
    console.log(
      `  ${name}: ${digits(pss() / 1e6)} MB with the runtimes, for a model of ${digits(model.byteLength / 1e6)} MB`,
    );
    for (const { child } of holders) child.kill();
  }
}

const only = new RegExp(values.only);
const jobs: { title: string; results: Result[] }[] = [];
const machine = `${cpus().length} x ${cpus()[0].model}, ${(totalmem() / 2 ** 30).toFixed(0)} GiB, kernel ${release()}`;
console.log(machine);
for (const work of SUITES[values.suite]().filter(({ title }) => only.test(title))) {
  await using contest = { [Symbol.asyncDispose]: async () => {}, ...await work.contest() };
  // Against an earlier commit, or against Node, the peers are left out.
  const { against, node } = values;
  const given = contest.contenders;
  const rivals = node ? onNode(given) : values.suite !== "engine" && against && atEarlierCommit(treeAt(against), given);
  const contenders = rivals ? [...given.filter(({ name }) => OURS.test(name)), ...rivals] : given;
  const results = await measure({ ...contest, contenders }, work.runs ?? Number(values.runs));
  const targets: Benchmark["targets"] = node ? [[/^Deno$/, 1 / 1.2, /^Node 26$/]] : pairwise("before", 1 / 1.1);
  report(rivals ? { title: work.title, targets } : work, results);
  jobs.push({ title: work.title, results });
}
if (values.suite === "headline") writeFileSync("docs/benchmarks.svg", chartOf(jobs, machine));
if (values.suite === "usual" && !values.against && !values.node) {
  for (const model of [big, real]) {
    const title = `summed PSS of three processes (${model.name})`;
    if (!only.test(title)) continue;
    console.log(`\n${title}`);
    await reportSharing(model);
  }
}

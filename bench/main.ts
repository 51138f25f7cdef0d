// deno task bench [--only REGEX] [--runs N] [--suite NAME] [--against COMMIT] [--node] [--bare SCRIPT]
import { readFileSync, writeFileSync } from "node:fs";
import { cpus, release, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { chartOf } from "./chart.ts";
import { formerly, library, onNode, OURS, pairwise, type Work } from "./contenders.ts";
import { convertingWork } from "./converting.ts";
import { cornerWorks } from "./corners.ts";
import { engineWorks } from "./engine.ts";
import { Subject, treeAt } from "./inputs.ts";
import { limitWorks } from "./limits.ts";
import { headerWorks, loadingWorks } from "./loading.ts";
import { measure, type Result, startContender } from "./measure.ts";
import { computingWorks } from "./computing.ts";
import { modelWorks } from "./models.ts";
import { remoteWorks } from "./remote.ts";
import { digits, report } from "./report.ts";
import { signingWorks } from "./signing.ts";
import { pairWorks, tenfoldWorks, transformingWorks } from "./transforming.ts";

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
const [big, real, many, huge] = ["1b", "real", "many", "7b"].map((name) => new Subject(name));
const SUITES: Record<string, () => Work[]> = {
  usual:
    () => [...headerWorks(many), ...[big, real].flatMap(loadingWorks), ...[big, real, many].flatMap(transformingWorks)],
  convert: () => [
    ...["pt", "legacy", "wide", "transposed"].map((form) => convertingWork(big, form)),
    ...[real, many].map((model) => convertingWork(model, "pt")),
  ],
  signing: () => [big, real].flatMap(signingWorks),
  remote: () => remoteWorks(big, real),
  headline: () =>
    [...loadingWorks(big), ...transformingWorks(big), ...signingWorks(big)]
      .filter(({ title }) =>
        /^(read into owned memory, warm|read, BF16 to F32|one rank|stats|verify, whole)/.test(title)
      ),
  engine: () => engineWorks({ big, real, many }, { former: treeAt(values.against ?? RELEASED), bare: values.bare }),
  models: () => modelWorks(big),
  computing: () => computingWorks(big),
  corners: cornerWorks,
  limits: limitWorks,
  pairs: () => pairWorks(16),
  "short-pairs": () => pairWorks(4),
  "7b": () => loadingWorks(huge),
  tenfold: tenfoldWorks,
};

/** Holds one model in three processes, and adds up their proportional shares of memory. */
async function reportSharing(model: Subject): Promise<void> {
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
  const rivals = node ? onNode(given) : values.suite !== "engine" && against && formerly(treeAt(against), given);
  const contenders = rivals ? [...given.filter(({ name }) => OURS.test(name)), ...rivals] : given;
  const results = await measure({ ...contest, contenders }, work.runs ?? Number(values.runs));
  const targets: Work["targets"] = node ? [[/^Deno$/, 1 / 1.2, /^Node 26$/]] : pairwise("before", 1 / 1.1);
  report(rivals ? { title: work.title, targets } : work, results);
  jobs.push({ title: work.title, results });
}
if (values.suite === "headline") writeFileSync("docs/benchmarks.svg", chartOf(jobs, machine));
for (const model of values.suite === "usual" && !values.against && !values.node ? [big, real] : []) {
  const title = `summed PSS of three processes (${model.name})`;
  if (!only.test(title)) continue;
  console.log(`\n${title}`);
  await reportSharing(model);
}

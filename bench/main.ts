// deno task bench [--only REGEX] [--runs N] [--suite NAME]
import { readFileSync } from "node:fs";
import { cpus, release, totalmem } from "node:os";
import { parseArgs } from "node:util";
import { table } from "../src/cli/text.ts";
import { library, OURS, type Work } from "./contenders.ts";
import { convertingWork } from "./converting.ts";
import { Subject } from "./inputs.ts";
import { headerWorks, loadingWorks } from "./loading.ts";
import { measure, type Result, startContender } from "./measure.ts";
import { pairWorks, tenfoldWorks, transformingWorks } from "./transforming.ts";

const { values } = parseArgs({
  options: {
    only: { type: "string", default: "" },
    runs: { type: "string", default: "5" },
    suite: { type: "string", default: "usual" },
  },
});
const [big, real, many, huge] = ["1b", "real", "many", "7b"].map((name) => new Subject(name));
const SUITES: Record<string, () => Work[]> = {
  usual:
    () => [...headerWorks(many), ...[big, real].flatMap(loadingWorks), ...[big, real, many].flatMap(transformingWorks)],
  convert: () => [
    ...["pt", "legacy", "wide", "transposed"].map((form) => convertingWork(big, form)),
    ...[real, many].map((model) => convertingWork(model, "pt")),
  ],
  pairs: () => pairWorks(16),
  "short-pairs": () => pairWorks(4),
  "7b": () => loadingWorks(huge),
  tenfold: tenfoldWorks,
};

function median({ times }: Result): number {
  const sorted = times.toSorted((a, b) => a - b);
  return (sorted[(times.length - 1) >> 1] + sorted[times.length >> 1]) / 2;
}

function digits(value: number): string {
  return !Number.isFinite(value) ? "-" : value >= 100 ? value.toFixed(0) : value.toPrecision(3);
}

function report({ title, targets }: Work, results: readonly Result[]): void {
  const rows = results.map((
    one,
  ) => [`  ${one.name}`, ...[median(one), Math.min(...one.times), one.anonymous / 1e6].map(digits)]);
  console.log(["", title, ...table([["", "median ms", "least ms", "anonymous MB"], ...rows], 1)].join("\n"));
  for (const [peers, factor, ours = OURS] of targets) {
    const [best] = results.filter(({ name }) => peers.test(name)).sort((a, b) => median(a) - median(b));
    const ratios = results.filter(({ name }) => ours.test(name)).map((one) => {
      const ratio = median(best) / median(one);
      return `${one.name} ${digits(ratio)}x${ratio < factor ? " (short)" : ""}`;
    });
    console.log(`  against ${best.name}, target ${Number(factor.toFixed(2))}x: ${ratios.join(", ")}`);
  }
}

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
console.log(`${cpus().length} x ${cpus()[0].model}, ${(totalmem() / 2 ** 30).toFixed(0)} GiB, kernel ${release()}`);
for (const work of SUITES[values.suite]().filter(({ title }) => only.test(title))) {
  report(work, await measure(work.contest(), work.runs ?? Number(values.runs)));
}
for (const model of values.suite === "usual" ? [big, real] : []) {
  const title = `summed PSS of three processes (${model.name})`;
  if (!only.test(title)) continue;
  console.log(`\n${title}`);
  await reportSharing(model);
}

// The targets of the engine itself: how close casts come to a bare loop, and what many jobs and many tensors cost.
import { totalmem } from "node:os";
import { peer } from "../tools/peers.ts";
import {
  atEarlierCommit,
  type Benchmark,
  commandLine,
  library,
  pairwise,
  python,
  renamed,
  type SpeedTarget,
} from "./contenders.ts";
import { type BenchModel, BUN, DENO, input, made, OUTPUT } from "./inputs.ts";
import type { Contender } from "./measure.ts";
import { digits } from "./report.ts";

/** The tree of an earlier commit, and a script that does the least that a cast takes: `SCRIPT FILE KERNEL` prints ms. */
export interface Baselines {
  readonly former: string;
  readonly bare: string | undefined;
}

const RUNTIMES = { Deno: DENO, Bun: BUN };

/** On Node, the baseline's ours.ts cannot wait for its start signal, so a shell waits for that and then starts it. */
const LINE_FIRST = `echo '{"anonymous":0}'; read line; echo "$line" | "$@" | tail -n +2`;

function bareLoops(script: string | undefined, path: string, kernel: string): Contender[] {
  const protocol = `echo '{"anonymous":0}'; read line; echo "{\\"ms\\":$("$@"),\\"anonymous\\":0}"`;
  return Object.entries(script ? RUNTIMES : {}).map(([name, runtime]) => (
    {
      name: `${name}, bare loop`,
      command: ["sh", "-c", protocol, "sh", ...runtime, script!, path, kernel],
      reads: [path],
    }
  ));
}

function castBenchmarks(model: BenchModel, { former, bare }: Baselines): Benchmark[] {
  const rows = [
    ["BF16 to F32", "bfloat16", "bf16ToF32", "cast", "F32"],
    ["F32 to BF16", "float32", "f32ToBf16", "cast", "BF16"],
    ["one rank of four by columns", model.name === "real" ? "float32" : "bfloat16", "gather", "rank", "1"],
  ];
  const variants = Object.keys(RUNTIMES).map((
    name,
  ): SpeedTarget => [new RegExp(`^${name}$`), 1 / 1.2, new RegExp(`^${name}, (after|from)`)]);
  return rows.map(([title, dtype, kernel, work, argument]) => ({
    title: `${title} (${model.name})`,
    targets: [...pairwise("bare loop", 1 / 1.2, 10), ...variants, [/^Node, before/, 1.3, /^Node$/]],
    contest() {
      const path = model.as(dtype);
      const checkpoint = path === model.path ? model.as("pt") : input(`${model.name}.${dtype}.pt`, "pt", path);
      const node = work === "cast"
        ? [{
          name: "Node",
          command: ["sh", "-c", LINE_FIRST, "sh", peer("node"), "bench/ours.ts", work, path, argument],
          reads: [path],
        }]
        : [];
      return {
        contenders: [
          ...library(work, path, argument),
          ...bareLoops(bare, path, kernel),
          ...renamed("after get", library(work, path, argument, "after-get")),
          ...renamed("from a checkpoint", library(work, checkpoint, argument, "checkpoint")),
          ...node,
          ...atEarlierCommit(former, node),
        ],
        primeBytes: (argument === "F32" ? 2.2 : 1.1) * model.byteLength + 2e8,
        staysCached: totalmem() > 8 * model.byteLength,
      };
    },
  }));
}

function crowdBenchmark(): Benchmark {
  const saves = (path: string, count: number): Contender[] =>
    library("saves", path, OUTPUT, `${count}`).map((one) => ({
      ...one,
      command: ["sh", "-c", 'ulimit -n 256; exec "$@"', "sh", ...one.command],
    }));
  return {
    title: "32 casts to files at once, under ulimit -n 256",
    targets: [],
    runs: 0,
    contest() {
      const path = input("pair-2.F32", "pair", "float32", "2");
      return { contenders: [...saves(path, 32), ...renamed("one job", saves(path, 1))] };
    },
    checks: (results) =>
      Object.keys(RUNTIMES).map((runtime) => {
        const [all, one] = [runtime, `${runtime}, one job`].map((name) =>
          results.find((result) => result.name === name)!
        );
        const threads = all.threads - one.threads;
        const memory = all.anonymous / one.anonymous;
        return [
          `${runtime}: ${threads} more threads, target 8; ${digits(memory)}x the memory, target 3`,
          threads <= 8 && memory <= 3,
        ];
      }),
  };
}

function commandBenchmark(many: BenchModel): Benchmark {
  return {
    title: "every command on 100,000 tensors",
    targets: [],
    runs: 0,
    contest() {
      const { path } = many;
      const signed = made("many.signed", (to) => [...BUN, "src/cli/main.ts", "sign", path, "--checksums", "-o", to]);
      const lines = [
        ["inspect", path],
        ["inspect", path, "--json"],
        ["validate", path, "--values"],
        ["stats", path],
        ["show", path, "model.layers.0.experts.0.weight"],
        ["schema", path],
        ["hash", path],
        ["load", path],
        ["audit", path],
        ["verify", signed, "--checksums"],
        ["diff", path, many.as("nudged"), "--rtol", "0.1"],
        ...[
          ["cast", path, "--dtype", "F16"],
          ["extract", path, "--include", "*.1*"],
          ["merge", many.as("sharded")],
          ["shard", path, "--max-shard-size", "10MB"],
          ["meta", path, "--set", "note=hello"],
          ["sign", path, "--checksums"],
          ["repair", path],
          ["convert", many.as("pt")],
        ].map((line) => [...line, "-o", OUTPUT]),
      ];
      const contenders = lines.flatMap((line) =>
        renamed(line.filter((word) => /^[a-z]+$|^--json/.test(word)).join(" "), commandLine(line, []))
      );
      return {
        contenders: contenders.filter(({ name }) => !name.startsWith("executable")),
        digestOutput: () => undefined,
      };
    },
    checks(results) {
      const [worst] = results.toSorted((a, b) => b.anonymous - a.anonymous);
      return [[`the most is ${digits(worst.anonymous / 1e6)} MB (${worst.name}), target 200`, worst.anonymous < 2e8]];
    },
  };
}

/** The rows of the `engine` suite. */
export function engineBenchmarks({ big, real, many }: Record<string, BenchModel>, yardsticks: Baselines): Benchmark[] {
  const list: Benchmark = {
    title: "open and list, first call (many)",
    targets: [[/^safetensors/, 4]],
    contest: () => ({ contenders: [...library("list", many.path), python("list", "mmap", many)], primeBytes: 3e8 }),
  };
  const views: Benchmark = {
    title: "open and all views, first call (real)",
    targets: pairwise("before", 10 / 6),
    runs: 15,
    contest() {
      const contenders = library("views", real.path).map((one) => ({ ...one, reads: [] }));
      const bare = Object.entries(RUNTIMES).map(([name, runtime]) => (
        { name: `${name}, bare`, command: [...runtime, "bench/bare_views.ts", real.path], reads: [] }
      ));
      return { contenders: [...contenders, ...atEarlierCommit(yardsticks.former, contenders), ...bare] };
    },
  };
  return [
    ...[big, real].flatMap((model) => castBenchmarks(model, yardsticks)),
    crowdBenchmark(),
    list,
    commandBenchmark(many),
    views,
  ];
}

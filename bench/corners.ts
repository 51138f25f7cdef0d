// Unusual inputs, for which no code was optimized.
import { join } from "node:path";
import { peer, realModel } from "../tools/peers.ts";
import { type Benchmark, commandLine, library, python } from "./contenders.ts";
import { EXECUTABLE, input, made, OUTPUT } from "./inputs.ts";
import { digestOutput } from "./transforming.ts";

const odd = (): string => input("odd.safetensors", "odd");
const INPUTS: Readonly<Record<string, () => string>> = {
  "tiny": () => input("tiny.safetensors", "tiny"),
  "odd shapes": odd,
  "misaligned": () => join(realModel("openai-community/gpt2"), "model.safetensors"),
  "huge metadata": () => input("metadata.safetensors", "metadata"),
  "500 shards": () => made("odd.shards", (path) => [EXECUTABLE, "shard", odd(), "--max-shard-size", "1", "-o", path]),
  "a million tensors": () => input("million.safetensors", "million"),
};

const IN_PROCESS: readonly (readonly [input: string, ...works: string[]])[] = [
  ["tiny", "list-again", "views-again", "read-again", "views", "cast F16"],
  ["odd shapes", "views", "read", "cast F16", "rank 0", "rank 1", "stats", `save ${OUTPUT} safetensors owned`],
  ["misaligned", "views", "read", "cast BF16", "rank 0", "stats"],
  ["huge metadata", "list", "list-again"],
  ["500 shards", "list", "views", "read", "cast F16"],
  ["a million tensors", "list", "views", "read"],
];

export function cornerBenchmarks(): Benchmark[] {
  const inProcess = IN_PROCESS.flatMap(([name, ...works]) =>
    works.map((line): Benchmark => {
      const [work, ...args] = line.split(" ");
      return {
        title: `${work === "save" ? work : line} (${name})`,
        targets: [[/^safetensors/, 1]],
        contest() {
          const path = INPUTS[name]();
          return {
            contenders: [...library(work, path, ...args), python(work, "mmap", path, ...args)],
            primeBytes: 2e9,
          };
        },
      };
    })
  );
  const whole = ["tiny", "odd shapes", "huge metadata", "a million tensors"].map((name): Benchmark => ({
    title: `cast, whole process (${name})`,
    targets: [[/^Python/, 1]],
    contest() {
      const reads = [INPUTS[name]()];
      const script = { name: "Python", command: [peer("python"), "bench/scripts.py", "cast", ...reads, OUTPUT], reads };
      return {
        contenders: [...commandLine(["cast", ...reads, "-t", "F16", "-o", OUTPUT], reads), script],
        digestOutput,
        primeBytes: 2e9,
      };
    },
  }));
  return [...inProcess, ...whole];
}

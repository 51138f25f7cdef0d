// Casts, slices, statistics and the commands that rewrite a model.
import { crc32 } from "node:zlib";
import { open } from "../mod.ts";
import { peer } from "../tools/peers.ts";
import { alsoTuned, type Benchmark, commandLine, library, limit, python } from "./contenders.ts";
import { type BenchModel, input, OUTPUT } from "./inputs.ts";

/** The loop of limit.c that moves as many bytes as a cast does. */
function limitModeOf(from: string, to: string): "double" | "halve" | "copy" {
  if (to === "F32") return "double";
  return from === "F32" ? "halve" : "copy";
}

const DEFAULT = /^safetensors mmap$/;
const TORCH_DTYPES: Readonly<Record<string, string>> = {
  F64: "float64",
  F32: "float32",
  F16: "float16",
  BF16: "bfloat16",
  F8_E4M3: "float8_e4m3fn",
  F8_E5M2: "float8_e5m2",
  F8_E4M3FNUZ: "float8_e4m3fnuz",
  F8_E5M2FNUZ: "float8_e5m2fnuz",
  F8_E8M0: "float8_e8m0fnu",
};

export function digestOutput(path: string = OUTPUT): number {
  using model = open(path);
  return [...model].reduce((sum, [, { bytes }]) => sum + crc32(bytes), 0);
}

export function transformingBenchmarks(model: BenchModel): Benchmark[] {
  const title = (text: string): string => `${text} (${model.name})`;
  const casts = [["BF16", "F32"], ["BF16", "F16"], ["F32", "BF16"]].map(([from, to]): Benchmark => ({
    title: title(`read, ${from} to ${to}`),
    targets: [[DEFAULT, 3], [/tuned/, 1]],
    contest() {
      const path = model.as(TORCH_DTYPES[from]);
      return {
        contenders: [
          ...library("cast", path, to),
          ...alsoTuned(python("cast", "mmap", path, to)),
          limit(limitModeOf(from, to), path),
        ],
        primeBytes: 2.5 * model.byteLength + 5e8,
      };
    },
  }));
  const ranks = ["rows", "columns"].map((by, axis): Benchmark => ({
    title: title(`one rank of four, by ${by}`),
    targets: [[DEFAULT, 2], [/^limit: memory/, 0.85]],
    contest: () => ({
      contenders: [
        ...library("rank", model.path, `${axis}`),
        ...alsoTuned(python("rank", "mmap", model, `${axis}`)),
        limit("copy", model.path, model.byteLength / 4),
        ...by === "columns" ? [limit("gather", model.path)] : [],
      ],
      primeBytes: model.byteLength + 5e8,
    }),
  }));
  const table = model.name === "real" ? "shared.weight" : "model.embed_tokens.weight";
  const takes = (model.name === "many" ? [] : ["1", "512"]).map((count): Benchmark => ({
    title: title(`take ${count} of the embedding rows as F32`),
    targets: [[DEFAULT, 2]],
    contest: () => ({
      contenders: [...library("take", model.path, table, count), python("take", "mmap", model, table, count)],
    }),
  }));
  const stats: Benchmark = {
    title: title("stats"),
    targets: [[DEFAULT, 5]],
    contest: () => ({ contenders: [...library("stats", model.path), python("stats", "mmap", model)] }),
  };
  const commands = ["cast", "merge", "shard", "meta", "diff"].map((command): Benchmark => ({
    title: title(`${command}, whole process`),
    targets: [[/^Python/, 3]],
    contest() {
      const source = command === "merge" ? model.as("sharded") : model.path;
      const isDiff = command === "diff";
      const target = isDiff ? model.as("nudged") : OUTPUT;
      const reads = isDiff ? [source, target] : [source];
      return {
        contenders: [
          ...commandLine(argumentsOf(command, source, target, model.byteLength), reads),
          { name: "Python", command: [peer("python"), "bench/scripts.py", command, source, target], reads },
        ],
        primeBytes: 2.2 * model.byteLength,
        digestOutput: isDiff ? () => undefined : digestOutput,
      };
    },
  }));
  return [...casts, ...ranks, ...takes, stats, ...commands];
}

function argumentsOf(command: string, source: string, target: string, byteLength: number): string[] {
  if (command === "diff") return [command, source, target, "--rtol", "0.1"];
  const options = {
    cast: ["--dtype", "F16"],
    shard: ["--max-shard-size", `${Math.floor(byteLength / 4)}`],
    meta: ["--set", "note=hello"],
  };
  return [command, source, "-o", target, ...options[command as keyof typeof options] ?? []];
}

/** Every pair of float types, on some matrices of 4096 by 4096. */
export function pairBenchmarks(matrices: number): Benchmark[] {
  const dtypes = Object.keys(TORCH_DTYPES);
  return dtypes.flatMap((from) =>
    dtypes.filter((to) => to !== from && to !== "F8_E8M0").map((to): Benchmark => ({
      title: `pair ${from} to ${to}`,
      targets: [[DEFAULT, 1]],
      contest() {
        const path = input(`pair-${matrices}.${from}`, "pair", TORCH_DTYPES[from], `${matrices}`);
        return {
          contenders: [...library("cast", path, to), python("cast", "mmap", path, to)],
          primeBytes: 5e8 + 2e8 * matrices,
        };
      },
    }))
  );
}

/** The commands on a sparse 25 GB model, for their memory. */
export function tenfoldBenchmarks(): Benchmark[] {
  return ["cast", "merge", "shard", "meta", "diff"].map((command) => ({
    title: `${command}, whole process (sparse 25 GB)`,
    targets: [],
    runs: 0,
    contest() {
      const path = input("25GB.sparse", "sparse", "25e9");
      return {
        contenders: commandLine(argumentsOf(command, path, command === "diff" ? path : OUTPUT, 25e9), []),
        digestOutput: () => undefined,
      };
    },
  }));
}

// Jobs that compute a model: quantizing, dequantizing and averaging, also after a merge.
import { ownersPython } from "../tools/peers.ts";
import { type Benchmark, commandLine, OURS, pairwise, renamed } from "./contenders.ts";
import { type BenchModel, EXECUTABLE, made, OUTPUT } from "./inputs.ts";
import type { Contender, Result } from "./measure.ts";
import { digits } from "./report.ts";

const WRITTEN = ["FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "NVFP4A16", "MXFP4A16"];
const OTHERS = [
  "gptq",
  "awq",
  "bitsandbytes",
  "bitsandbytes-int8",
  "mlx",
  "mxfp4",
  "Q4_0",
  "Q5_1",
  "Q8_0",
  "Q2_K",
  "Q3_K",
  "Q4_K",
  "Q5_K",
  "Q6_K",
  "IQ4_XS",
];

/** A peer of computing.py, with its arguments. */
type Peer = readonly [name: string, ...args: string[]];

function python(...args: string[]): string[] {
  return [ownersPython(), "bench/computing.py", ...args];
}

/** A file or a folder that computing.py makes from `model`. */
export function computingInput(model: BenchModel, kind: string, ...args: string[]): string {
  return made([model.name, kind, ...args].join("."), (path) => python(kind, model.path, path, ...args));
}

/** Whether our contenders stayed below `mostBytes` of anonymous memory. */
export function memoryCheck(results: readonly Result[], mostBytes: number, ours = OURS): [string, boolean] {
  const most = Math.max(...results.filter(({ name }) => ours.test(name)).map(({ anonymous }) => anonymous));
  return [`the most memory is ${digits(most / 1e6)} MB, target ${digits(mostBytes / 1e6)}`, most < mostBytes];
}

/** The rows of the `computing` suite. */
export function computingBenchmarks(model: BenchModel): Benchmark[] {
  const input = (kind: string, ...args: string[]): string => computingInput(model, kind, ...args);
  const quantized = (scheme: string): string =>
    made(
      `${model.name}.${scheme}`,
      (path) => [EXECUTABLE, "quantize", input("llama"), "--scheme", scheme, "-o", `${path}/`],
    );

  function work(title: string, line: () => string[], peer?: () => Peer, factor = 0): Benchmark {
    return {
      title: `${title}, whole process (${model.name})`,
      targets: peer
        ? [[/^(llmcompressor|compressed-tensors)$/, factor], ...pairwise("cast", title.includes("NVFP4") ? 0.25 : 0.5)]
        : [],
      contest() {
        const args = line();
        const [, source] = args;
        const reads = args.filter((word) => word.startsWith("/"));
        const [name, ...more] = peer?.() ?? [];
        const others: Contender[] = name === undefined ? [] : [
          ...renamed(
            "cast",
            commandLine(["cast", input("llama"), "--dtype", "F16", "-o", `${OUTPUT}/`], [input("llama")]),
          ),
          { name, command: python(name, source, OUTPUT, ...more), reads },
          { name: `${name}, imports alone`, command: python(name, source, OUTPUT, "imports"), reads: [] },
        ];
        // The contenders round differently, so their outputs are not compared here. `tests/owners` checks ours.
        return {
          contenders: [...commandLine([...args, "-o", `${OUTPUT}/`], reads), ...others],
          primeBytes: 2.2 * model.byteLength,
          digestOutput: () => undefined,
        };
      },
      checks: (results) => [memoryCheck(results, 2e8)],
    };
  }

  const decoding = (source: string): string[] => ["cast", source, "--dequantize", "--dtype", "BF16"];
  return [
    ...WRITTEN.map((scheme) =>
      work(
        `quantize to ${scheme}`,
        () => ["quantize", input("llama"), "--scheme", scheme],
        /DYNAMIC|W4|NV/.test(scheme) ? () => ["llmcompressor", scheme] : undefined,
        5,
      )
    ),
    ...["apart", "stacked", "transposed"].flatMap((layout) =>
      ["FP8_DYNAMIC", "W4A16"].map((scheme) =>
        work(
          `quantize experts that are ${layout} to ${scheme}`,
          () => ["quantize", input("moe", layout), "--scheme", scheme],
        )
      )
    ),
    ...WRITTEN.map((scheme) =>
      work(
        `dequantize ${scheme}`,
        () => decoding(quantized(scheme)),
        scheme === "W4A16" ? () => ["compressed-tensors"] : undefined,
        3,
      )
    ),
    ...OTHERS.map((format) => work(`dequantize the layers as ${format}`, () => decoding(input("packed", format)))),
    ...[
      work("quantize 25 GB of zeros to NVFP4A16", () => ["quantize", input("tenfold"), "--scheme", "NVFP4A16"]),
      work("merge a LoRA of rank 16 into 25 GB of zeros, and quantize to W4A16", () => {
        const adapter = made("tenfold.adapter", (path) => python("adapter", input("tenfold"), path, "16"));
        return ["merge", input("tenfold"), "--lora", adapter, "--scheme", "W4A16"];
      }),
    ].map((memoryOnly) => ({ ...memoryOnly, runs: 0 })),
    work("average two", () => ["average", input("llama"), model.as("nudged")]),
    work(
      "chain W4A16, a LoRA of rank 16 and FP8_DYNAMIC",
      () => ["merge", quantized("W4A16"), "--lora", input("adapter", "16"), "--scheme", "FP8_DYNAMIC"],
    ),
  ];
}

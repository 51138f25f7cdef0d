// Whole models: joining a distributed checkpoint, converting ONNX, and downloading from a Hub on loopback.
import { statSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { hubFile, ownersPython, peer } from "../tools/peers.ts";
import { startHub } from "../tools/servers.ts";
import { type Benchmark, commandLine, OURS, pairwise, renamed } from "./contenders.ts";
import { type BenchModel, EXECUTABLE, made, OUTPUT } from "./inputs.ts";
import { digits } from "./report.ts";
import { digestOutput } from "./transforming.ts";

/** The interpreter with a PATH on which DeepSpeed finds its build tools. */
function python(...args: string[]): string[] {
  return ["env", `PATH=${dirname(ownersPython())}:${process.env.PATH}`, ownersPython(), ...args];
}

function joiningBenchmark(model: BenchModel, kind: string): Benchmark {
  const isZero = kind.startsWith("zero");
  const owner = isZero ? "zero_to_fp32" : "dcp_to_torch_save";
  const ranks = isZero ? 2 : 4;
  return {
    title: `convert ${kind} of ${ranks} ranks, whole process (${model.name})`,
    targets: [...pairwise("plain copy", 1 / 1.3), [new RegExp(owner), 4]],
    contest() {
      const launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", `--nproc-per-node=${ranks}`];
      const source = made(
        `${model.name}.${kind}`,
        (path) => python(...launch, "bench/distributed.py", kind, model.path, path),
      );
      const plain = isZero
        ? made(`${model.name}.half`, (path) => python("bench/distributed.py", "half", model.path, path))
        : model.path;
      return {
        contenders: [
          ...commandLine(["convert", source, "-o", `${OUTPUT}/`], [source]),
          ...renamed("plain copy", commandLine(["merge", plain, "-o", `${OUTPUT}/`], [plain])),
          { name: owner, command: python("bench/distributed.py", owner, source, OUTPUT), reads: [source] },
        ],
        primeBytes: 2.2 * model.byteLength,
        // dcp_to_torch_save writes a pickle.
        digestOutput: () => statSync(OUTPUT).isFile() ? undefined : digestOutput(),
      };
    },
    checks(results) {
      const most = Math.max(...results.filter(({ name }) => OURS.test(name)).map(({ anonymous }) => anonymous));
      return [[`the most memory is ${digits(most / 1e6)} MB, target 200`, most < 2e8]];
    },
  };
}

function downloadBenchmark(model: BenchModel, form: "one file" | "shards"): Benchmark {
  return {
    title: `download ${form} to the cache, whole process (${model.name})`,
    targets: [[/^hf download$/, 1], [/then sync/, 1]],
    async contest() {
      const folder = form === "shards" ? model.as("sharded") : made(
        `${model.name}.folder`,
        (path) => ["sh", "-c", 'mkdir "$1" && ln -L "$0" "$1/model.safetensors"', model.path, path],
      );
      const hub = await startHub(folder);
      const hf = [peer("hf"), "download", "o/r", "--quiet"];
      const env = [
        "env",
        `HF_ENDPOINT=${hub.origin}`,
        `HF_HUB_CACHE=${OUTPUT}`,
        `HF_HOME=${join(OUTPUT, "home")}`,
        "HF_HUB_DISABLE_UPDATE_CHECK=1",
      ];
      const contenders = [
        ...commandLine(["download", "hf://o/r"], [folder]),
        { name: "hf download", command: hf, reads: [folder] },
        { name: "hf download, then sync", command: ["sh", "-c", '"$@" && sync', "sh", ...hf], reads: [folder] },
      ];
      return {
        ...hub,
        contenders: contenders.map((one) => ({ ...one, command: [...env, ...one.command] })),
        primeBytes: 1.2 * model.byteLength,
        digestOutput: () => digestOutput(join(OUTPUT, "models--o--r/snapshots", hub.commit)),
      };
    },
  };
}

/** The rows of the `models` suite. */
/** The weights of a real ONNX model, beside a copy of the same weights from safetensors. */
function onnxBenchmark(): Benchmark {
  return {
    title: "convert ONNX, whole process (all-MiniLM-L6-v2)",
    targets: pairwise("plain copy", 1 / 1.1),
    runs: 20,
    contest() {
      const source = hubFile("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx");
      const plain = made("minilm.safetensors", (path) => [EXECUTABLE, "convert", source, "-o", path]);
      return {
        contenders: [
          ...commandLine(["convert", source, "-o", OUTPUT], [source]),
          ...renamed("plain copy", commandLine(["merge", plain, "-o", OUTPUT], [plain])),
        ],
        primeBytes: 2.2 * statSync(source).size,
        digestOutput,
      };
    },
  };
}

export function modelBenchmarks(big: BenchModel): Benchmark[] {
  return [
    ...["dcp", "dcp-columns", "zero2", "zero3"].map((kind) => joiningBenchmark(big, kind)),
    onnxBenchmark(),
    ...(["one file", "shards"] as const).map((form) => downloadBenchmark(big, form)),
  ];
}

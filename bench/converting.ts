// From a PyTorch checkpoint to safetensors.
import { peer } from "../tools/peers.ts";
import { type Benchmark, commandLine } from "./contenders.ts";
import { type BenchModel, OUTPUT } from "./inputs.ts";
import { digestOutput } from "./transforming.ts";

/** `form` is `pt`, `legacy`, `transposed`, or `wide`, which is over 4 GiB for the 1b model. */
export function convertingBenchmark(model: BenchModel, form: string): Benchmark {
  const easy = model.name !== "many" && form !== "transposed";
  // PyTorch cannot map its legacy format.
  const scripts = form === "legacy" ? ["convert"] : ["convert", "convert-mmap"];
  return {
    title: `convert ${form}, whole process (${model.name})`,
    targets: scripts.map((script, i) => [new RegExp(`^Python ${script}$`), easy ? 3 - i : 1]),
    contest() {
      const source = model.as(form);
      const reads = [source];
      return {
        contenders: [
          ...commandLine(["convert", source, "-o", OUTPUT], reads),
          ...scripts.map((script) => ({
            name: `Python ${script}`,
            command: [peer("python"), "bench/scripts.py", script, source, OUTPUT],
            reads,
          })),
        ],
        primeBytes: 2.2 * model.byteLength,
        digestOutput,
      };
    },
  };
}

// deno run -A bench/gpu.ts [--gigabytes 14] [--runs 2] [--python python3] [--peer-device cuda:0]
//
// The tests and the benchmark for a machine with a GPU. It needs Deno, PyTorch and safetensors, and no network.
import { execFileSync, spawnSync } from "node:child_process";
import { randomFillSync } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import process from "node:process";
import { parseArgs } from "node:util";
import { save, Tensor } from "../mod.ts";
import { devices } from "../src/cuda/mod.ts";
import { type Contender, measure } from "./measure.ts";
import { report } from "./report.ts";

const { values } = parseArgs({
  options: {
    "gigabytes": { type: "string", default: "14" },
    "runs": { type: "string", default: "2" },
    "python": { type: "string", default: "python3" },
    "peer-device": { type: "string", default: "cuda:0" },
  },
});
/** The matrices of one layer of a model of seven billion parameters: 436 MB. */
const LAYER = {
  q: [4096, 4096],
  k: [1024, 4096],
  v: [1024, 4096],
  o: [4096, 4096],
  gate: [14336, 4096],
  up: [14336, 4096],
  down: [4096, 14336],
  norm: [4096],
};
const TO_PICKLE =
  "import sys, torch; from safetensors.torch import load_file; torch.save(load_file(sys.argv[1]), sys.argv[2])";

async function makeModel(path: string): Promise<void> {
  const noise = randomFillSync(new Uint8Array(2 * 14336 * 4096 + 2 ** 16));
  const layers = Math.ceil(Number(values.gigabytes) / 0.4375);
  const tensors = Array.from({ length: layers }, () => Object.entries(LAYER)).flatMap((layer, i) =>
    layer.map(([name, shape], j): [string, Tensor] => {
      const start = 2 * (8 * i + j) % 2 ** 16;
      const end = start + shape.reduce((a, b) => a * b, 2);
      return [`layers.${i}.${name}`, new Tensor("BF16", shape, noise.subarray(start, end))];
    })
  );
  await save(path, tensors, { metadata: { format: "pt" } });
}

function succeeds([program, ...args]: readonly string[], input = ""): boolean {
  return spawnSync(program, args, { input, stdio: ["pipe", "ignore", "ignore"] }).status === 0;
}

console.log(devices());
const runtimes = [
  {
    name: "Deno",
    run: [process.execPath, "run", "-A", "--no-check"],
    test: [process.execPath, "test", "-A", "--no-check"],
  },
  { name: "Bun", run: ["node_modules/.bin/bun"], test: ["node_modules/.bin/bun", "test", "--timeout", "120000"] },
].filter(({ run }) => succeeds([run[0], "--version"]));
for (const { test: [program, ...args] } of runtimes) {
  execFileSync(program, [...args, "./tests/cuda/any_driver.test.ts"], { stdio: "inherit" });
}

const folder = mkdtempSync(join(tmpdir(), "tensorfile-gpu-"));
const path = join(folder, "m.safetensors");
const pickle = join(folder, "m.pt");
try {
  await makeModel(path);
  execFileSync(values.python, ["-c", TO_PICKLE, path, pickle]);
  const python = (name: string, loader: string, file = path): Contender => (
    { name, command: [values.python, "bench/gpu_peers.py", loader, file, values["peer-device"]], reads: [file] }
  );
  const others = [["fastsafetensors"], ["runai", "runai_model_streamer"], ["instanttensor"]].flatMap(
    ([loader, module = loader]) => {
      const contender = python(`peer: ${loader}`, loader);
      const isInstalled = succeeds([
        values.python,
        "-c",
        `import importlib.util as u; assert u.find_spec("${module}")`,
      ]);
      if (isInstalled && succeeds(contender.command, "go\n")) return [contender];
      console.log(`Left out ${loader}, which ${isInstalled ? "fails here" : "is not installed"}.`);
      return [];
    },
  );
  const contenders = [
    ...runtimes.map(({ name, run }) => ({ name, command: [...run, "bench/ours.ts", "gpu", path], reads: [path] })),
    python("safetensors", "reference"),
    python("torch.load", "torch", pickle),
    python("peer: copies from the mapping", "mapping"),
    ...others,
    { ...python("limit: pinned copies", "pinned"), reads: [] },
  ];
  // The first round reads every byte back, and compares the contenders' checksums.
  const targets = [[/^limit/, 0.85], [/^safetensors/, 3], [/^torch/, 8], [/^peer/, 1]] as const;
  report(
    { title: `load ${values.gigabytes} GB of BF16 to the GPU, warm`, targets },
    await measure({ contenders }, Number(values.runs)),
  );
} finally {
  rmSync(folder, { recursive: true });
}

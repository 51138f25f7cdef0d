// The pinned programs that the interop tests and the benchmark compare against. They live outside the repository.
import { execFileSync, spawnSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { CACHE, fromNpm } from "./installed.ts";

// From conda-forge, because PyPI's default build of PyTorch brings gigabytes of CUDA libraries.
const PACKAGES = [
  "python=3.12",
  "pytorch-cpu=2.13.0",
  "safetensors=0.8.0",
  "numpy=2.5.4",
  "ml_dtypes=0.5.4",
  "transformers=5.17.0",
  "huggingface_hub=1.32.0",
  "hyperfine=1.20.0",
  "nodejs=24",
  "nginx=1.31.1",
  "seaweedfs=4.18",
  "curl",
  "pip",
  // NVIDIA's cuda.h, and ptxas.
  "cuda-cudart-dev_linux-64=13.2.75",
  "cuda-nvcc-tools=13.2",
];
/** conda-forge lacks model-signing, which imports pyOpenSSL without declaring it. */
const PYPI_PACKAGES = ["model-signing==1.1.1", "pyopenssl", "diffusers==0.44.0"];

/** The path of one of the peers' programs. The first call installs them all. */
export function peer(program: string): string {
  const prefix = join(
    CACHE,
    `peers-${createHash("sha256").update([...PACKAGES, ...PYPI_PACKAGES].join()).digest("hex").slice(0, 8)}`,
  );
  if (!existsSync(join(prefix, "complete"))) {
    const args = [
      "create",
      "--quiet",
      "--yes",
      "--prefix",
      prefix,
      "--override-channels",
      "-c",
      "conda-forge",
      ...PACKAGES,
    ];
    if (spawnSync("micromamba", args, { stdio: "inherit" }).status !== 0) {
      throw new Error("Could not install the peers. Is micromamba on the PATH?");
    }
    execFileSync(join(prefix, "bin/python"), [
      "-m",
      "pip",
      "install",
      "--quiet",
      "--root-user-action=ignore",
      ...PYPI_PACKAGES,
    ], { stdio: "inherit" });
    writeFileSync(join(prefix, "complete"), "");
  }
  return join(prefix, "bin", program);
}

/** Libraries for training and quantizing, which only the task `owners` and the benchmark need. */
const OWNER_PACKAGES = [
  "deepspeed==0.20.4",
  "accelerate==1.16.0",
  "llmcompressor==0.15.0",
  "compressed-tensors==0.20.1",
  "auto-round==0.16.1",
  "bitsandbytes==0.51.0",
  "mlx[cpu]==0.32.5",
  "peft==0.22.0",
  "gguf",
  "setuptools",
];

/** A Python that has the peers and `packages`, in an environment called `name`. The first call installs them. */
function pythonWith(name: string, packages: readonly string[]): string {
  const prefix = join(peer("python"), "../..", name);
  const python = join(prefix, "bin/python");
  if (!existsSync(join(prefix, "complete"))) {
    execFileSync(peer("python"), ["-m", "venv", "--system-site-packages", prefix]);
    execFileSync(python, ["-m", "pip", "install", "--quiet", "--no-build-isolation", ...packages], {
      stdio: "inherit",
    });
    writeFileSync(join(prefix, "complete"), "");
  }
  return python;
}

/** A Python that has those libraries too. */
export function ownersPython(): string {
  return pythonWith("owners", OWNER_PACKAGES);
}

/** A Python that has ModelOpt, and the library of ComfyUI's quantized formats. */
export function exportersPython(): string {
  return pythonWith("exporters-0.49.0", ["nvidia-modelopt==0.49.0", "comfy-kitchen==0.2.44", "accelerate==1.16.0"]);
}

/** A Python that has the library of ONNX. */
export function onnxPython(): string {
  return pythonWith("onnx-1.24.0", ["onnx==1.24.0"]);
}

/** The path of a file from huggingface.co, in the standard client's cache. The `others` are downloaded too. */
export function hubFile(repository: string, name: string, ...others: string[]): string {
  const code = "import sys; from huggingface_hub import hf_hub_download as get\n" +
    "print([get(sys.argv[1], file) for file in sys.argv[2:]][0])";
  return execFileSync(peer("python"), ["-c", code, repository, name, ...others], {
    encoding: "utf8",
    stdio: ["ignore", "pipe", "pipe"],
  }).trim();
}

/** The folder of a model from there. */
export function realModel(name: string, ...more: string[]): string {
  return dirname(hubFile(name, "config.json", "model.safetensors", ...more));
}

/** Each version of Node that is tested, with its program. conda-forge's Node 26 has FFI only behind a flag. */
export function nodes(): Record<"24" | "26", string> {
  return { 24: peer("node"), 26: fromNpm("node", `node-${process.platform}-${process.arch}@26.15.1`, "bin/node") };
}

// The programs that load our output, at the versions that the table of architectures was made with. They are installed
// once, outside the repository.
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { call, installed } from "./installed.ts";

const TRANSFORMERS_PACKAGES = ["transformers==5.21.0", "compressed-tensors==0.20.1"];
/** Installed without their requirements, which include a CUDA build of PyTorch. */
const VLLM_PACKAGES = ["vllm==0.36.0", "xgrammar==0.2.9", "apache-tvm-ffi==0.1.11"];
/** The requirements of vLLM that only a GPU needs, or that are installed already. */
const UNWANTED =
  /^(?:torch|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming|numba|xgrammar)|extra ==/;

function pipInstall(python: string, ...args: string[]): void {
  call(python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore", ...args);
}

/** PyTorch comes from conda-forge, because PyPI's default build brings gigabytes of CUDA libraries. */
export function pythonWith(
  name: string,
  packages: { conda: string[]; pip: string[] },
  finish = (_: string) => {},
): string {
  const folder = installed(name, JSON.stringify(packages), (to) => {
    const options = ["--quiet", "--yes", "--prefix", join(to, "env"), "--override-channels", "-c", "conda-forge"];
    call("micromamba", "create", ...options, "pip", ...packages.conda);
    finish(join(to, "env/bin/python"));
    pipInstall(join(to, "env/bin/python"), ...packages.pip);
  });
  return join(folder, "env/bin/python");
}

/** A Python with transformers, compressed-tensors and PEFT. */
export function transformersPython(): string {
  const conda = ["python=3.13", "pytorch-cpu=2.14.1"];
  return pythonWith("transformers", { conda, pip: [...TRANSFORMERS_PACKAGES, "peft==0.22.0"] });
}

/** A Python with mlx-lm, and with transformers to make its models. */
export function mlxPython(): string {
  const conda = ["python=3.13", "pytorch-cpu=2.14.1"];
  return pythonWith("mlx-lm", { conda, pip: [...TRANSFORMERS_PACKAGES, "mlx[cpu]==0.32.5", "mlx-lm==0.32.2"] });
}

/** A Python that can build every model of transformers, and those of vLLM. conda-forge has torchvision for PyTorch 2.13. */
export function trialsPython(): string {
  const conda = ["python=3.12", "pytorch-cpu=2.13.0", "torchvision=0.28=cpu*"];
  const pip = [...TRANSFORMERS_PACKAGES, "timm", "scipy"];
  return pythonWith(`trials-${VLLM_PACKAGES[0].replace("==", "-")}`, { conda, pip }, (python) => {
    pipInstall(python, "--no-deps", ...VLLM_PACKAGES);
    const code = "from importlib.metadata import requires; print(*requires('vllm'), sep='\\n')";
    const requirements = execFileSync(python, ["-c", code], { encoding: "utf8" }).trim().split("\n");
    pipInstall(python, "--no-warn-conflicts", ...requirements.filter((line) => !UNWANTED.test(line)));
  });
}

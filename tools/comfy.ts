// ComfyUI, as a peer. It is under the GPL, so it runs from a checkout outside the repository.
import { join } from "node:path";
import process from "node:process";
import { call, installed } from "./installed.ts";
import { pythonWith } from "./loaders.ts";

const FORK = "https://github.com/silveroxides/ComfyUI";
/** Version 0.29.0. */
const COMMIT = "4f874c5e3a2fafb9938273c5f3fc47d2da017667";
/** What its loaders import. The rest of its requirements are for its server and its page. */
const COMFY_PACKAGES = [
  ...["comfy-kitchen==0.2.44", "comfy-aimdo==0.4.10", "transformers==5.21.0"],
  ...["torchsde", "einops", "sentencepiece", "scipy", "psutil", "av"],
];
/** The tools that train and convert adapters for image models. */
const TRAINER_PACKAGES = ["diffusers==0.44.0", "peft==0.22.0", "lycoris-lora==4.1.3"];

/** The folder of ComfyUI's source: that in `COMFYUI`, or else a clone at the pinned commit. */
export function comfyCheckout(): string {
  if (process.env.COMFYUI) return process.env.COMFYUI;
  const folder = installed("comfyui", COMMIT, (to) => {
    const source = join(to, "source");
    call("git", "init", "--quiet", source);
    call("git", "-C", source, "fetch", "--quiet", "--depth", "1", FORK, COMMIT);
    call("git", "-C", source, "checkout", "--quiet", COMMIT);
  });
  return join(folder, "source");
}

/** A Python that can import ComfyUI's loaders from its checkout, and has diffusers, PEFT and LyCORIS. */
export function comfyPython(): string {
  const conda = ["python=3.12", "pytorch-cpu=2.10.0", "torchvision=*=cpu*", "torchaudio=2.10.0=cpu*"];
  return pythonWith("comfy", { conda, pip: [...COMFY_PACKAGES, ...TRAINER_PACKAGES] });
}

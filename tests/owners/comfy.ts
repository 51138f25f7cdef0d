// Image models against the programs that own them. ComfyUI's classes give tiny models with the native names, and the
// converters of diffusers give the same models with its names. It needs ComfyUI's source, so `owners` does not run it.
import { join } from "node:path";
import { test } from "node:test";
import { comfyCheckout, comfyPython } from "../../tools/comfy.ts";
import { CLI, ROOT, scratch, succeed } from "../support.ts";

/** Calls a function of a script with `args`. It runs our command, and raises if a result is wrong. */
function check(script, name, ...args) {
  using at = scratch();
  const job = { checkout: comfyCheckout(), command: CLI, name, args };
  console.log(succeed([comfyPython(), "-B", join(ROOT, "tests/owners", script), JSON.stringify(job)], { cwd: at() }));
}

for (const family of ["sd15", "sd2", "sdxl", "flux", "flux2", "sd3", "wan", "qwen", "z_image"]) {
  test(`what diffusers and LyCORIS train on ${family} is merged under either of its names`, () => {
    check("comfy_trainers.py", "in_both_directions", family);
  });
}

test("each text encoder of a checkpoint and of a pipeline takes its part, at its own strength", () => {
  check("comfy_trainers.py", "text_encoders");
});

for (const family of ["sd15", "flux", "wan", "qwen"]) {
  test(`ComfyUI loads a merged ${family}, which agrees with its own patching`, () => {
    check("comfy_loader.py", "merged", family);
  });
  test(`ComfyUI loads a quantized ${family}, which agrees with the original`, () => {
    check("comfy_loader.py", "quantized", family);
  });
}

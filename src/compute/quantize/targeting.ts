// Writes the `targets` and `ignore` of a compressed-tensors configuration. The prefix of a layer's name depends on the
// loader and on the model's class, so `ignore` cannot list full names. Each entry is a pattern for the outermost module
// that holds no quantized layer, and uses the shortest ending of its name that matches no quantized one.

import { USUAL_HEAD } from "../../architectures/conventions.ts";
import { templateOf } from "../../architectures/row.ts";
import { VLLM_WRAPPER_STEPS } from "../../architectures/vllm.ts";
import type { LayerTargets } from "./config_section.ts";

/**
 * Declares the layers in `quantized`, and none in `left`. Both have each layer under every name that it goes by, and
 * `left` may have templates. `prefix` is the first step that the bare model lacks.
 */
export function targetingOf(quantized: readonly string[], left: readonly string[], prefix = ""): LayerTargets {
  const taken = new Set(VLLM_WRAPPER_STEPS);
  for (const layer of new Set(quantized)) {
    for (const run of [layer, templateOf(layer)].flatMap(runsOf)) taken.add(run);
  }
  const ignore = new Set([...new Set(left)].flatMap((layer) => entriesOf(layer, taken, prefix)));
  // vLLM's head is not of the class `Linear`, so it needs a target of its own.
  const head = quantized.includes(USUAL_HEAD) ? [`re:(.*\\.)?${USUAL_HEAD}$`] : [];
  return { targets: ["Linear", ...head], ignore: [...ignore] };
}

/** Every sequence of neighbouring steps in a name. */
function runsOf(name: string): string[] {
  const steps = name.split(".");
  return steps.flatMap((_, start) => steps.slice(start).map((_, i) => steps.slice(start, start + i + 1).join(".")));
}

function entriesOf(layer: string, taken: ReadonlySet<string>, prefix: string): string[] {
  if (layer === USUAL_HEAD) return [layer];
  const template = templateOf(layer).split(".");
  const firstNumber = template.indexOf("#");
  for (let end = 1; end <= template.length; end++) {
    // A run that reaches into a block starts no later than the name of the list of blocks.
    const latestStart = firstNumber >= 0 && firstNumber < end ? Math.max(0, firstNumber - 1) : end - 1;
    for (const steps of [template, layer.split(".")]) {
      for (let start = latestStart; start >= 0; start--) {
        const run = steps.slice(start, end).join(".");
        if (taken.has(run)) continue;
        if (end === steps.length) return [`re:(.*\\.)?${sourceOf(run)}$`];
        // vLLM renames some towers, and does the same to an entry only if that has the whole path.
        const isTower = firstNumber >= end;
        const path = isTower ? [`re:${sourceOf(steps.slice(0, end).join("."))}\\..*`] : [];
        return [`re:(.*\\.)?${sourceOf(run)}(\\..*)?$`, ...path];
      }
    }
  }
  // Even its whole name occurs inside a quantized layer's, so the pattern must match from the start.
  const bare = layer.startsWith(`${prefix}.`) ? [layer.slice(prefix.length + 1)] : [];
  return [layer, ...bare].map((name) => `re:${sourceOf(name)}$`);
}

/** A regular expression, as Python and JavaScript both read it. */
function sourceOf(name: string): string {
  return name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replaceAll("#", "\\d+");
}

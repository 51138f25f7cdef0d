import { UsageError } from "../../format/errors.ts";
import { counted, quote, size } from "../../format/text.ts";
import { verified } from "../../integrity/mod.ts";
import { checkCrcs } from "../../model/checks.ts";
import { timeLoad } from "../../ops/load.ts";
import type { Command } from "../command.ts";
import { INPUT_OPTIONS, notesOf, openOperand } from "../input.ts";
import { SPLIT_OPTIONS, splitOf } from "../split.ts";
import { KEY_OPTIONS, trustOf } from "../trust.ts";

function deviceOf(text: string): number | undefined {
  const [matched, index = "0"] = /^cpu$|^cuda(?::(\d+))?$/.exec(text) ?? [];
  if (!matched) throw new UsageError(`--device is ${quote(text)}, which is neither cpu nor cuda:N.`);
  return text === "cpu" ? undefined : Number(index);
}

export const load: Command = {
  summary: "Load a model into memory or to a GPU, and report the time, the rate and the memory",
  operands: ["INPUT"],
  options: {
    device: { short: "d", value: "DEVICE", help: "cpu, which is the default, or cuda:N" },
    dtype: { short: "t", value: "DTYPE", help: "cast F64, F32, F16 and BF16 tensors to this on the way" },
    check: { help: "read every byte back, and compare it" },
    ...SPLIT_OPTIONS,
    ...INPUT_OPTIONS,
    key: { ...KEY_OPTIONS.key, help: "verify the signature as it loads, with this public key" },
    checksums: { help: "verify the checksums as it loads" },
  },
  examples: ["model.safetensors", "llama/ --device cuda:0 --check"],
  async run(args, job) {
    const name = args.one("device") ?? "cpu";
    const device = deviceOf(name);
    const dtype = args.dtype("dtype");
    const check = args.has("check");
    const trust = args.has("key") || args.has("checksums") ? trustOf(args) : undefined;
    using model = await openOperand(args, { job });
    await checkCrcs(model, job().signal);
    const source = trust ? verified(model, trust) : model;
    const timing = await timeLoad(source.select({ dtype, split: splitOf(args, model) }), { device, check, ...job() });
    const { tensors, byteLength, seconds, peakHostBytes, deviceBytes } = timing;
    const rate = Math.round(byteLength / seconds);
    return {
      json: { device: name, ...timing, bytesPerSecond: rate, checked: check },
      notes: notesOf(model),
      lines: () => [
        `Loaded ${counted(tensors, "tensor")} (${size(byteLength)}) to ${name} in ${seconds.toFixed(3)} s: ${
          size(rate)
        }/s`,
        `Memory: ${size(peakHostBytes)} on the host at the most${
          deviceBytes ? `, ${size(deviceBytes)} on the GPU` : ""
        }`,
        ...check ? ["Every byte that was read back is equal."] : [],
      ],
    };
  },
};

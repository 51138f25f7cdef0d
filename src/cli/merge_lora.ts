import { mergeAdapters } from "../compute/adapters/merge_adapters.ts";
import { OTHER_COMPONENTS } from "../compute/adapters/strengths.ts";
import type { JobOptions } from "../engine/job_options.ts";
import { TensorfileError, UsageError } from "../format/errors.ts";
import { withoutOptionAdvice } from "../format/option_mentions.ts";
import type { Arguments } from "./arguments.ts";
import type { Report } from "./command.ts";
import { writeComputed } from "./computed.ts";
import { openInputs, openOperand } from "./input.ts";
import { outputOf } from "./output.ts";

/** Each `--strength` is for the `--lora` before it, or for one component of that. */
function strengthsOf(args: Arguments): Record<string, number>[] {
  const strengths: Map<string, number>[] = [];
  for (const [option, value] of args.inOrder("lora", "strength")) {
    if (option === "lora") {
      strengths.push(new Map());
      continue;
    }
    const [, component = OTHER_COMPONENTS, number] = /^(?:([^=]+)=)?(.*)$/s.exec(value)!;
    const own = strengths.at(-1);
    const isNumber = number.trim() !== "" && Number.isFinite(Number(number));
    if (!own || own.has(component) || !isNumber) {
      throw new UsageError(
        "Give one --strength, which is a number, after the --lora that it is for, and one as COMPONENT=NUMBER for " +
          "each component that differs.",
      );
    }
    own.set(component, Number(number));
  }
  return strengths.map((own) => Object.fromEntries(own));
}

/** Runs `merge` with `--lora`. */
export async function mergeLoras(args: Arguments, job: () => JobOptions): Promise<Report> {
  if (args.operands.length > 1 || args.has("axis") || args.has("replace")) {
    throw new UsageError("With --lora, give one base, and no --axis or --replace.");
  }
  const output = outputOf(args, job);
  const strengths = strengthsOf(args);
  using base = await openOperand(args, { job, dequantize: true });
  using adapters = await openInputs(args, args.all("lora"), {
    job,
    select: undefined,
    variant: undefined,
    skipUnsupported: false,
  }).catch((error) => {
    // The flags for reading an input apply to the base, so they would not help with an adapter.
    if (error instanceof TensorfileError) error.message = withoutOptionAdvice(error);
    throw error;
  });
  const merged = await mergeAdapters(base, adapters.map((model, i) => ({ model, strength: strengths[i] })), {
    dtype: args.dtype("dtype"),
    skipUnmatched: args.has("skip-unmatched"),
    signal: job().signal,
  });
  return await writeComputed(args, merged, { inputs: [base], output: output(base) });
}

import { average as averageModels, type AverageOptions } from "../../compute/average.ts";
import { decodedInputOf } from "../../compute/derive.ts";
import { UsageError } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { matching } from "../../ops/patterns.ts";
import type { Command } from "../command.ts";
import { RESULT_DTYPE_OPTION, SCHEME_OPTIONS, writeComputed } from "../computed.ts";
import { INPUT_OPTIONS, type Models, openInputs } from "../input.ts";
import { MODEL_OUTPUT_OPTIONS, outputOf } from "../output.ts";

/** The weights of each tensor, by rules such as `0.3,0.7` and `PATTERN=0.3,0.7`. */
function weightsOf(rules: readonly string[], inputs: Models): AverageOptions["weights"] {
  const parsed = rules.map((rule) => {
    const at = rule.lastIndexOf("=");
    const weights = rule.slice(at + 1).split(",").map((text) => text.trim() === "" ? NaN : Number(text));
    return { pattern: at < 0 ? undefined : rule.slice(0, at), weights };
  });
  const [usual, second] = parsed.filter(({ pattern }) => pattern === undefined);
  if (second) throw new UsageError("Give --weights with no pattern only once.");
  if (parsed.every((rule) => rule === usual)) return usual?.weights;
  const names = inputs.flatMap((input) => [...decodedInputOf(input).values.keys()]);
  const special = parsed.flatMap(({ pattern, weights }) =>
    pattern === undefined ? [] : { pattern, weights, matches: matching([pattern], { keys: () => names }) }
  );
  const ruleOf = (name: string): typeof special[number] | undefined => special.find(({ matches }) => matches(name));
  const used = new Set(names.map(ruleOf));
  const idle = special.find((rule) => !used.has(rule));
  if (idle) {
    throw new UsageError(`Earlier patterns take every tensor that ${quote(idle.pattern)} matches. Put it first.`);
  }
  return (name) => (ruleOf(name) ?? usual)?.weights;
}

export const average: Command = {
  summary: "Average models with equal names and shapes, or take any weighted sum of them",
  operands: ["INPUT..."],
  options: {
    weights: { value: "[PATTERN=]W,W,...", help: "one for each input, used as they are, even if negative; may repeat" },
    ...RESULT_DTYPE_OPTION,
    ...SCHEME_OPTIONS,
    ...INPUT_OPTIONS,
    ...MODEL_OUTPUT_OPTIONS,
  },
  details: [
    "A tensor takes the weights of the first pattern that matches its name, or else those with no pattern, or",
    "else equal ones. A later input need not have a tensor for which its weight is 0.",
    "",
    "Integers and bookkeeping come from the first input: position_ids, the noise schedule, v_pred and ztsnr,",
    "and model_ema.* unless every input has it.",
  ],
  examples: [
    "step-1000/ step-2000/ -o mean/",
    "base/ tuned/ --weights 0.25,0.75 -o mixed/",
    "a.safetensors b.safetensors --weights '*.middle_block.*=0.2,0.8' --weights 'first_stage_model.*=1,0' -o ab.safetensors",
  ],
  async run(args, job) {
    const output = outputOf(args, job);
    using inputs = await openInputs(args, args.operands, { job, dequantize: true });
    const weights = weightsOf(args.all("weights"), inputs);
    return await writeComputed(args, averageModels(inputs, { weights, dtype: args.dtype("dtype") }), {
      inputs,
      output: output(inputs[0]),
    });
  },
};

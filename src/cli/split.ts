import { UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import type { ModelSource } from "../model/model_source.ts";
import type { Split } from "../model/select_options.ts";
import { matching } from "../ops/patterns.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** The options that take one rank's share. */
export const SPLIT_OPTIONS: CommandUsage["options"] = {
  rank: { value: "N", help: "take the share of this rank, from 0" },
  "world-size": { value: "N", help: "the number of ranks" },
  axis: { value: "[PATTERN=]AXIS", help: "the axis to cut (0), or none; may repeat, and the first match wins" },
};

/** The `split` that the options ask for. */
export function splitOf(args: Arguments, model: ModelSource): Split | undefined {
  if (!Object.keys(SPLIT_OPTIONS).some((name) => args.has(name))) return undefined;
  const rank = args.number("rank");
  const worldSize = args.number("world-size");
  if (rank === undefined || worldSize === undefined) throw new UsageError("Give both --rank and --world-size.");
  return { rank, worldSize, axis: axisRuleOf(args, model) };
}

/** What `--axis` says. Once there is a pattern, a tensor that no rule matches stays whole. */
export function axisRuleOf(args: Arguments, model: ModelSource): Split["axis"] {
  const rules = (args.has("axis") ? args.all("axis") : ["0"]).map((text) => {
    const [matched, pattern, axis] = /^(?:(.*)=)?(-?\d+|none)$/s.exec(text) ?? [];
    if (!matched) throw new UsageError(`--axis needs a number, none, or PATTERN=AXIS, not ${quote(text)}.`);
    return { matches: pattern === undefined ? undefined : matching([pattern], model), axis: Number(axis) };
  });
  return (name, { shape }) => {
    const rule = rules.find(({ matches }) => matches?.(name) ?? true);
    if (!rule || Number.isNaN(rule.axis)) return null;
    return rule.matches || shape.at(rule.axis) !== undefined ? rule.axis : null;
  };
}

import { matching } from "../ops/patterns.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** The option that narrows what a command looks at. */
export const FILTER_OPTION: CommandUsage["options"] = {
  filter: { short: "f", value: "PATTERN", help: "only the tensors whose names contain this; * is any text" },
};

/** The `names` that `--filter` selects. */
export function filterOf(
  args: Arguments,
  model: { keys(): Iterable<string> },
): ((name: string) => boolean) | undefined {
  return args.has("filter") ? matching(args.all("filter").map((text) => `*${text}*`), model) : undefined;
}

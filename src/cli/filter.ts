import type { SelectOptions } from "../model/select_options.ts";
import { matching, patternOf } from "../ops/patterns.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** The option that narrows what a command looks at. */
export const FILTER_OPTION: CommandUsage["options"] = {
  filter: { short: "f", value: "PATTERN", help: "only the tensors whose names contain this; * is any text" },
};

/** The `names` that `--filter` selects. */
export function filterOf(args: Arguments, model: { keys(): Iterable<string> }): SelectOptions["names"] {
  return args.has("filter") ? matching(args.all("filter").map((text) => `*${text}*`), model) : undefined;
}

/** `--filter` as a test for the names of tensors that could not be read. Unlike `filterOf`, it may match none. */
export function filterOfOthers(args: Arguments): (name: string) => boolean {
  const patterns = args.all("filter").map((text) => patternOf(`*${text}*`));
  return (name) => patterns.length === 0 || patterns.some((pattern) => pattern.test(name));
}

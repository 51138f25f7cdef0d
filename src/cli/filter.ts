import type { ModelSource, SelectOptions } from "../../mod.ts";
import { matching } from "../ops/mod.ts";
import type { Arguments, Usage } from "./arguments.ts";

/** The option that narrows what a command looks at. */
export const FILTER_OPTION: Usage["options"] = {
  filter: { short: "f", value: "PATTERN", help: "only the tensors whose names contain this; * is any text" },
};

/** The `names` that `--filter` selects. */
export function filterOf(args: Arguments, model: ModelSource): SelectOptions["names"] {
  return args.has("filter") ? matching(args.all("filter").map((text) => `*${text}*`), model) : undefined;
}

// Words that both the readers of checkpoints and their reports use.

import { quote } from "../format/text.ts";

/** What `skipped` says of a tensor that `select` leaves out. */
export const NOT_SELECTED = "not selected";

/** A sentence that points to the weights, with a space before it. Empty if there is no suggestion. */
export function adviceOf([best, inner]: readonly string[]): string {
  const word = (path: string): string => /^[\w.-]+$/.test(path) ? path : quote(path);
  if (best === undefined) return "";
  return ` For the weights alone, use --select ${word(best)}${
    inner ? `, or --select ${word(inner)} for the model inside them` : ""
  }.`;
}

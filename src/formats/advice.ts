// Words that both the readers of checkpoints and their reports use.

import { quote } from "../format/text.ts";

/** What `skipped` says of a tensor that `select` leaves out. */
export const NOT_SELECTED = "not selected";

/** A sentence that points to the weights, with a space before it. Empty if there is no suggestion. */
export function adviceOf([best, inner]: readonly string[]): string {
  if (best === undefined) return "";
  const alternative = inner ? `, or { select: ${quote(inner)} } for the model inside them` : "";
  return ` For the weights alone, use { select: ${quote(best)} }${alternative}.`;
}

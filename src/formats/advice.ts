// Text that is shared by the errors of the checkpoint readers and by their summaries.

import { quote } from "../format/text.ts";

/** What `skipped` says of a tensor that `select` leaves out. */
export const NOT_SELECTED = "not selected";

/** Advice on which `select` gives the weights, with a leading space. Empty if there is no suggestion. */
export function adviceOf([best, inner]: readonly string[]): string {
  if (best === undefined) return "";
  const alternative = inner ? `, or { select: ${quote(inner)} } for the model inside them` : "";
  return ` For the weights alone, use { select: ${quote(best)} }${alternative}.`;
}

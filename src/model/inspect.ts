// A model as `console.log` shows it. No tensor is read.
import type { ByName } from "../format/entries.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import type { Part } from "../listing/part.ts";
import { formatDescription } from "../tensor/inspect.ts";

const SHOWN_TENSORS = 20;
const SHOWN_KEYS = 5;
const SHOWN_CHARACTERS = 120;

interface ModelOverview {
  readonly label: string;
  readonly metadata: Metadata;
  readonly isClosed: boolean;
  /** Whether to print one line only, because the model is nested too deeply in the value that is logged. */
  readonly isBrief: boolean;
}

/** Where a model is from and its size, then the start of its metadata and of its tensors. */
export function formatModel(parts: ByName<Part>, { label, metadata, isClosed, isBrief }: ModelOverview): string {
  const tensors: string[] = [];
  const keys = Object.keys(metadata);
  let byteLength = 0;
  for (const [name, part] of parts) {
    if (tensors.length < SHOWN_TENSORS) tensors.push(`${brief(name)}: ${formatDescription(part)}`);
    byteLength += part.byteLength;
  }
  const size = `${parts.size} tensor${parts.size === 1 ? "" : "s"}, ${byteLength.toLocaleString("en")} bytes`;
  const title = `Model of ${label} (${size}${isClosed ? ", closed" : ""})`;
  const pairs = keys.slice(0, SHOWN_KEYS).map((key) => `${brief(key)}: ${brief(metadata[key])}`);
  const lines = withRest(tensors, parts.size);
  if (keys.length > 0) lines.unshift(`metadata: { ${withRest(pairs, keys.length).join(", ")} }`);
  return isBrief || lines.length === 0 ? title : `${title} {\n  ${lines.join(",\n  ")}\n}`;
}

function brief(text: string): string {
  return quote(text.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}...` : text);
}

function withRest(shown: string[], count: number): string[] {
  return count > shown.length ? [...shown, `... ${count - shown.length} more`] : shown;
}

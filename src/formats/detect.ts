import type { Fault } from "../format/errors.ts";
import { unsupported } from "./faults.ts";
import type { FileFormat, ModelFormat, UnreadFormat } from "./format.ts";
import { SAFETENSORS } from "./safetensors/format.ts";

/**
 * The one of `formats` that a file is in, by its `head`. A valid safetensors header can spell any short signature,
 * so that format wins over any other.
 */
export function detect(
  formats: readonly ModelFormat[],
  head: string,
  path: string,
): FileFormat | UnreadFormat | undefined {
  const sniffers = formats.filter((format) => "sniff" in format);
  const matches = sniffers.filter((format) => format.sniff(head, path));
  return matches.find(isSafetensorsFormat) ?? matches[0];
}

/** Whether a row is that of safetensors, with the usual reader or another. */
export function isSafetensorsFormat(format: ModelFormat): format is FileFormat {
  return format.kind === "file" && format.tier === SAFETENSORS.tier;
}

/** The fault for a file in a format that is not read. */
export function notRead({ name, advice }: UnreadFormat): Fault {
  return unsupported(`it is ${name}, which we do not read${advice ? `. ${advice}` : ""}`);
}

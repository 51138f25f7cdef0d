// Turns the options that the library's errors and notes name into the flags of the running command.

import { type OptionSpelling, respellMessage, respellNotes } from "../format/option_mentions.ts";
import { escapeText, quote } from "../format/text.ts";
import { IS_WINDOWS } from "../io/files/paths.ts";
import type { CommandUsage } from "./arguments.ts";

/** The flags whose names are not the option's in kebab case. */
const RENAMED: ReadonlyMap<string, string> = new Map([
  ["overwrite", "force"],
  ["headersOnly", "headers"],
  ["requireLicence", "require-license"],
  ["folder", "output"],
]);

/** A flag in `RENAMED` does not also stand for the option of its own name: `diff --headers` sends no HTTP headers. */
function flagOf(option: string): string | undefined {
  if (RENAMED.values().some((flag) => flag === option)) return undefined;
  return RENAMED.get(option) ?? option.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`);
}

/** A value as it must be typed. It may come from a file, and a POSIX shell would run a `$(...)` in double quotes. */
function shellWord(text: string): string {
  if (/^[\w.,/:@+=-]+$/.test(text)) return text;
  return IS_WINDOWS ? quote(text) : escapeText(`'${text.replaceAll("'", "'\\''")}'`);
}

function withValue(flag: string, value: unknown): string {
  const text = String(value);
  return `--${flag}${text.startsWith("-") ? "=" : " "}${shellWord(text)}`;
}

function spellingFor(usage: CommandUsage | undefined): OptionSpelling {
  return ({ name, value }) => {
    const flag = flagOf(name);
    if (flag === undefined || !usage || !Object.hasOwn(usage.options, flag)) return undefined;
    if (value === false || value === null) return undefined;
    if (value === undefined || value === true) return `--${flag}`;
    const placeholder = usage.options[flag].value;
    if (placeholder === undefined) return undefined;
    // A list of patterns or paths is given by repeating the flag, and any other with commas.
    const values = ["PATTERN", "PATH"].includes(placeholder) ? [value].flat() : [value];
    return values.map((item) => withValue(flag, item)).join(" ");
  };
}

/** An error's message for the user of a command. Advice about an option that the command lacks is left out. */
export function messageWithFlags(message: string, usage: CommandUsage | undefined): string {
  return respellMessage(message, spellingFor(usage));
}

/**
 * Notes for the user of a command. An indented line stays as it is: it is a row of a table, in which a file's text is
 * not quoted.
 */
export function notesWithFlags(notes: readonly string[], usage: CommandUsage): string[] {
  const spell = spellingFor(usage);
  return notes.flatMap((note) => note.startsWith(" ") ? [note] : respellNotes([note], spell));
}

import { parseArgs, type ParseArgsConfig } from "node:util";
import { type Dtype, DTYPES, parseDtype } from "../format/dtype.ts";
import { UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { IS_WINDOWS } from "../io/files/paths.ts";
import { expandWildcards } from "./wildcards.ts";

/** One flag. `value` is what the help calls its argument. Without that, the flag takes none. */
export interface FlagSpec {
  readonly help: string;
  readonly value?: string;
  readonly short?: string;
}

/** The operands and flags of a command, for parsing and for its help. */
export interface CommandUsage {
  readonly summary: string;
  /** Their names. A last one that ends in `...` may repeat. */
  readonly operands: readonly string[];
  readonly options: Readonly<Record<string, FlagSpec>>;
  /** Lines of its help, after the options. */
  readonly details?: readonly string[];
  readonly examples: readonly string[];
}

/** The flags that every command has. */
export const COMMON_OPTIONS: CommandUsage["options"] = {
  json: { help: "print the result, or the error, as JSON" },
  help: { short: "h", help: "show this help" },
};

function parse(config: ParseArgsConfig): ReturnType<typeof parseArgs> {
  try {
    return parseArgs(config);
  } catch (error) {
    throw new UsageError((error as Error).message);
  }
}

/** Turns `--axis -1` into `--axis=-1`, since `parseArgs` would take the number for an option. */
function joinNegativeValues(args: readonly string[], { options }: CommandUsage): string[] {
  const words: string[] = [];
  for (const word of args) {
    const followsFlagWithValue = options[words.at(-1)?.slice(2) ?? ""]?.value !== undefined;
    if (followsFlagWithValue && /^-\.?\d/.test(word)) words[words.length - 1] += `=${word}`;
    else words.push(word);
  }
  return words;
}

/** A command's parsed arguments. Wrong usage throws a `UsageError`, as in the library. */
export class Arguments {
  readonly operands: readonly string[];
  readonly #given: readonly (readonly [string, string])[];
  readonly #values: Readonly<Record<string, unknown>>;

  constructor(args: readonly string[], usage: CommandUsage) {
    const options = Object.fromEntries(
      Object.entries({ ...usage.options, ...COMMON_OPTIONS }).map((
        [name, { value, short }],
      ) => [name, { type: value ? "string" as const : "boolean" as const, multiple: true, ...short && { short } }]),
    );
    const words = joinNegativeValues(args, usage);
    const { values, positionals, tokens } = parse({ args: words, options, allowPositionals: true, tokens: true });
    this.#given = tokens!.flatMap((token) => token.kind === "option" ? [[token.name, token.value!] as const] : []);
    const { length } = usage.operands;
    const repeats = usage.operands.at(-1)?.endsWith("...");
    this.operands = repeats && IS_WINDOWS ? positionals.flatMap(expandWildcards) : positionals;
    this.#values = values;
    if (!this.has("help") && (repeats ? this.operands.length < length : positionals.length !== length)) {
      throw new UsageError(
        `Expected ${usage.operands.join(" ") || "no input"}, but got ${positionals.map(quote).join(" ") || "nothing"}.`,
      );
    }
  }

  has(name: string): boolean {
    return name in this.#values;
  }

  all(name: string): string[] {
    return this.#values[name] as string[] | undefined ?? [];
  }

  /** The values of several options, each with its option, in the order of the command line. */
  inOrder(...names: string[]): (readonly [string, string])[] {
    return this.#given.filter(([name]) => names.includes(name));
  }

  one(name: string): string | undefined {
    const [value, extra] = this.all(name);
    if (extra !== undefined) throw new UsageError(`--${name} may be given only once.`);
    return value;
  }

  number(name: string): number | undefined {
    const text = this.one(name);
    if (text === undefined) return undefined;
    if (text.trim() === "" || Number.isNaN(Number(text))) {
      throw new UsageError(`--${name} needs a number, not ${quote(text)}.`);
    }
    return Number(text);
  }

  dtype(name: string): Dtype | undefined {
    const text = this.one(name);
    const dtype = parseDtype(text ?? "");
    if (text === undefined || dtype) return dtype;
    throw new UsageError(`--${name} is ${quote(text!)}, which is none of ${DTYPES.join(", ")}.`);
  }
}

/**
 * The `tensorfile` command. Run it with `--help`.
 *
 * @module
 */
import process from "node:process";
import project from "../../deno.json" with { type: "json" };
import { escapeText, quote, TensorfileError } from "../../mod.ts";
import { Arguments, helpOf } from "./arguments.ts";
import type { Command } from "./command.ts";
import { audit } from "./commands/audit.ts";
import { cast } from "./commands/cast.ts";
import { convert } from "./commands/convert.ts";
import { diff } from "./commands/diff.ts";
import { extract } from "./commands/extract.ts";
import { inspect } from "./commands/inspect.ts";
import { merge } from "./commands/merge.ts";
import { meta } from "./commands/meta.ts";
import { repair } from "./commands/repair.ts";
import { shard } from "./commands/shard.ts";
import { show } from "./commands/show.ts";
import { stats } from "./commands/stats.ts";
import { validate } from "./commands/validate.ts";
import { Terminal } from "./terminal.ts";
import { table, toJson } from "./text.ts";

const COMMANDS: ReadonlyMap<string, Command> = new Map(
  Object.entries({ inspect, validate, stats, show, diff, cast, extract, merge, shard, meta, repair, convert, audit }),
);

function overview(): string[] {
  return [
    "Usage: tensorfile COMMAND INPUT [options]",
    "",
    "INPUT is a safetensors file, a shard index, or a folder that holds a model.",
    "",
    ...table(Array.from(COMMANDS, ([name, { summary }]) => [`  ${name}`, summary])),
    "",
    "Every command has --help and --json. Example: tensorfile inspect model.safetensors",
  ];
}

function print(lines: readonly string[]): void {
  for (let first = 0; first < lines.length; first += 1000) console.log(lines.slice(first, first + 1000).join("\n"));
}

/** Runs one command line, prints its result, and returns the exit status. */
export async function main([name, ...rest]: readonly string[]): Promise<number> {
  const command = COMMANDS.get(name), terminal = new Terminal();
  try {
    if (!command) {
      if (name === "--version") print([project.version]);
      else if (["--help", "-h", "help"].includes(name)) print(overview());
      else {throw new TypeError(
          `${name === undefined ? "Give a command" : `${quote(name)} is not a command`}: ${
            [...COMMANDS.keys()].join(", ")
          }.`,
        );}
      return 0;
    }
    const args = new Arguments(rest, command);
    if (args.has("help")) {
      print(helpOf(name, command));
      return 0;
    }
    const report = await command.run(args, () => terminal.job());
    terminal.clear();
    print(args.has("json") ? [toJson(report.json)] : report.lines());
    return report.failed ? 1 : 0;
  } catch (error) {
    terminal.clear();
    if (terminal.interrupted) return terminal.interrupted;
    const isUsage = error instanceof TypeError || error instanceof RangeError;
    if (!isUsage && !(error instanceof TensorfileError)) throw error;
    const code = isUsage ? "usage" : error.code, message = escapeText(error.message.replaceAll("\n", " "));
    if (name === "--json" || rest.includes("--json")) print([toJson({ error: { code, message } })]);
    else {console.error(
        `tensorfile: ${message} ${isUsage ? `See tensorfile ${command ? `${name} ` : ""}--help.` : `[${code}]`}`,
      );}
    return isUsage ? 2 : command?.troubleStatus ?? 1;
  }
}

if (import.meta.main) main(process.argv.slice(2)).then((status) => process.exitCode = status);

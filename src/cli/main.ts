#!/usr/bin/env node
/**
 * The `tensorfile` command. Run it with `--help`.
 *
 * @module
 */
import process from "node:process";
import project from "../../deno.json" with { type: "json" };
import { escapeText, quote, redactUrls, TensorfileError } from "../../mod.ts";
import { Arguments, helpOf } from "./arguments.ts";
import type { Command } from "./command.ts";
import { Terminal } from "./terminal.ts";
import { table, toJson } from "./text.ts";

/** Each is loaded when it is run, so that none pays for the start of another. */
const COMMANDS: ReadonlyMap<string, () => Promise<Record<string, Command>>> = new Map(Object.entries({
  inspect: () => import("./commands/inspect.ts"),
  validate: () => import("./commands/validate.ts"),
  schema: () => import("./commands/schema.ts"),
  stats: () => import("./commands/stats.ts"),
  show: () => import("./commands/show.ts"),
  diff: () => import("./commands/diff.ts"),
  cast: () => import("./commands/cast.ts"),
  extract: () => import("./commands/extract.ts"),
  merge: () => import("./commands/merge.ts"),
  shard: () => import("./commands/shard.ts"),
  meta: () => import("./commands/meta.ts"),
  repair: () => import("./commands/repair.ts"),
  convert: () => import("./commands/convert.ts"),
  audit: () => import("./commands/audit.ts"),
  load: () => import("./commands/load.ts"),
  keygen: () => import("./commands/keygen.ts"),
  sign: () => import("./commands/sign.ts"),
  verify: () => import("./commands/verify.ts"),
  hash: () => import("./commands/hash.ts"),
}));

async function commandOf(name: string): Promise<Command | undefined> {
  return (await COMMANDS.get(name)?.())?.[name];
}

async function overview(): Promise<string[]> {
  const rows = await Array.fromAsync(COMMANDS.keys(), async (name) => [`  ${name}`, (await commandOf(name))!.summary]);
  return [
    "Usage: tensorfile COMMAND INPUT [options]",
    "",
    "INPUT is a safetensors file, a shard index, a folder that holds a model, a URL, or hf://owner/repo.",
    "",
    ...table(rows),
    "",
    "Every command has --help and --json. Example: tensorfile inspect model.safetensors",
  ];
}

function print(lines: Iterable<string>): void {
  const batch: string[] = [];
  for (const line of lines) if (batch.push(line) === 1000) console.log(batch.splice(0).join("\n"));
  if (batch.length > 0) console.log(batch.join("\n"));
}

/** Runs one command line, prints its result, and returns the exit status. */
export async function main([name, ...rest]: readonly string[]): Promise<number> {
  const command = await commandOf(name), terminal = new Terminal();
  try {
    if (!command) {
      if (name === "--version") print([project.version]);
      else if (["--help", "-h", "help"].includes(name)) print(await overview());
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
    const code = isUsage ? "usage" : error.code, message = escapeText(redactUrls(error.message).replaceAll("\n", " "));
    if (name === "--json" || rest.includes("--json")) print([toJson({ error: { code, message } })]);
    else {console.error(
        `tensorfile: ${message} ${isUsage ? `See tensorfile ${command ? `${name} ` : ""}--help.` : `[${code}]`}`,
      );}
    return isUsage ? 2 : command?.troubleStatus ?? 1;
  }
}

if (import.meta.main) main(process.argv.slice(2)).then((status) => process.exitCode = status);

#!/usr/bin/env node
/**
 * The `tensorfile` command. Run it with `--help`.
 *
 * @module
 */
import process from "node:process";
import project from "../../deno.json" with { type: "json" };
import { TensorfileError, UsageError, UsageRangeError } from "../format/errors.ts";
import { escapeText, quote, redactUrls } from "../format/text.ts";
import { Arguments } from "./arguments.ts";
import type { Command, Report } from "./command.ts";
import { messageWithFlags, notesWithFlags } from "./flags.ts";
import { helpOf } from "./help.ts";
import { jsonPieces, toJson } from "./json.ts";
import { print } from "./print.ts";
import { Terminal } from "./terminal.ts";
import { table } from "./text.ts";

/** A command's module is imported only when it runs, which keeps start-up short. */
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
  quantize: () => import("./commands/quantize.ts"),
  average: () => import("./commands/average.ts"),
  shard: () => import("./commands/shard.ts"),
  meta: () => import("./commands/meta.ts"),
  repair: () => import("./commands/repair.ts"),
  convert: () => import("./commands/convert.ts"),
  download: () => import("./commands/download.ts"),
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
    "INPUT is a safetensors file, a checkpoint, a shard index, a folder that holds a model, a URL, or hf://owner/repo.",
    "",
    ...table(rows),
    "",
    "Every command has --help and --json. Example: tensorfile inspect model.safetensors",
  ];
}

const USAGE_STATUS = 2;
/** The exit status for a bug of ours, as sysexits.h has it. */
const INTERNAL_STATUS = 70;

async function runWithoutCommand(name: string | undefined): Promise<Iterable<string>> {
  if (name === "--version") return [project.version];
  if (name === "--help" || name === "-h" || name === "help") return await overview();
  const problem = name === undefined ? "Give a command" : `${quote(name)} is not a command`;
  throw new UsageError(`${problem}: ${[...COMMANDS.keys()].join(", ")}.`);
}

/** The code that a failure is reported under. */
function failureCodeOf(error: unknown): string {
  if (error instanceof UsageError || error instanceof UsageRangeError) return "usage";
  return error instanceof TensorfileError ? error.code : "internal";
}

/** Says why a command failed, and returns the exit status. */
async function reportFailure(error: unknown, words: readonly string[], command: Command | undefined): Promise<number> {
  const code = failureCodeOf(error);
  const text = code === "internal"
    ? `This is a bug in tensorfile: ${(error as Error | undefined)?.stack ?? error}`
    : messageWithFlags((error as Error).message, command);
  const message = escapeText(redactUrls(text).replaceAll("\n", " "));
  const { path, tensor } = error instanceof TensorfileError ? error : { path: undefined, tensor: undefined };
  const help = command ? `tensorfile ${words[0]} --help` : "tensorfile --help";
  const hint = code === "usage" ? `See ${help}.` : `[${code}]`;
  const complain = (): void => console.error(`tensorfile: ${message} ${hint}`);
  if (words.includes("--json")) {
    await print([toJson({ error: { code, message, path: path && redactUrls(path), tensor } })]).catch(complain);
  } else complain();
  if (code === "usage") return USAGE_STATUS;
  return code === "internal" ? INTERNAL_STATUS : command?.troubleStatus ?? 1;
}

async function printReport(report: Report, command: Command, { asJson }: { asJson: boolean }): Promise<void> {
  const notes = notesWithFlags(report.notes ?? [], command);
  if (asJson) {
    const hasNotes = notes.length > 0 || report.notesAreResult;
    await print(jsonPieces(hasNotes ? { ...report.json as object, notes } : report.json), "");
  } else if (report.notesAreResult) {
    await print([...notes, ...report.lines()]);
  } else {
    await print(report.lines());
    for (const note of notes) console.error("%s", note);
  }
}

/** Runs one command line, prints its result, and returns the exit status. */
export async function main(words: readonly string[]): Promise<number> {
  const [name, ...rest] = words;
  const command = await commandOf(name);
  const terminal = new Terminal();
  try {
    const args = command && new Arguments(rest, command);
    if (!args || args.has("help")) {
      await print(command ? helpOf(name, command) : await runWithoutCommand(name));
      return 0;
    }
    const report = await command.run(args, () => terminal.job());
    terminal.clear();
    await printReport(report, command, { asJson: args.has("json") });
    return report.failed ? 1 : 0;
  } catch (error) {
    terminal.clear();
    return terminal.interrupted ?? await reportFailure(error, words, command);
  }
}

if (import.meta.main) {
  main(process.argv.slice(2)).then((status) => {
    process.exitCode = status;
  });
}

// Runs tests on other systems: `deno task platforms [PLATFORM [TEST_FILE...]]`. docs/architecture.md says what it needs.
// The first run installs about 3 GB into the cache.
import { execFileSync, spawnSync } from "node:child_process";
import { closeSync, createReadStream, globSync, openSync, rmSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import process from "node:process";
import project from "../deno.json" with { type: "json" };
import { CACHE } from "./installed.ts";
import { type Build, LAUNCHERS, programOf } from "./platforms_setup.ts";

/** A platform's name may be given whole, or up to the dash. */
const PLATFORMS = [
  ...["bun", "deno", "node", "executable"].map((runtime) => `windows-${runtime}`),
  ...["bun", "deno", "executable"].map((runtime) => `arm64-${runtime}`),
  ...["bun", "executable"].map((runtime) => `musl-${runtime}`),
];
const BUN_TARGETS: Record<string, string> = { windows: "windows-x64", arm64: "linux-arm64", musl: "linux-x64-musl" };
const TEST_COMMANDS: Record<string, string[]> = {
  bun: ["test", "--timeout", "1200000"],
  deno: ["test", "-A", "--no-check"],
  node: ["--test", "--test-concurrency=1"],
};
const LIBRARY_TESTS = ["tests/{format,tensor,engine,model,readers,io,integrity,ops,cli}/*.test.ts"];
const EXECUTABLE_TESTS = [
  "tests/{cli,platforms}/*.test.ts",
  "tests/slow/{writers,gates,signing_cli,remote_faults}.test.ts",
];
const CLI_ENTRY = "src/cli/main.ts";

/** Builds `entry` as the task `compile` would, around the Bun of `system`, or else of this machine. */
function compile(system?: string, entry = CLI_ENTRY): string {
  const path = resolve(`dist/${basename(entry, ".ts")}-${system ?? "here"}${system === "windows" ? ".exe" : ""}`);
  const [bun, ...args] = project.tasks.compile.replace(CLI_ENTRY, entry).split(" ");
  const foreign = system
    ? [`--target=bun-${BUN_TARGETS[system]}`, `--compile-executable-path=${programOf(`${system}-bun` as Build)}`]
    : [];
  execFileSync(bun, [...args, ...foreign, "--outfile", path]);
  return path;
}

/** Node under Wine cannot write to a pipe or a terminal, so the output goes through a file. */
async function passes([program, ...args]: string[], variables: Record<string, string>): Promise<boolean> {
  const log = join(CACHE, `platforms-${process.pid}.log`);
  const fd = openSync(log, "w");
  const { status, error } = spawnSync(program, args, {
    stdio: ["ignore", fd, fd],
    env: { ...process.env, ...variables },
  });
  closeSync(fd);
  if (error) throw error;
  for await (const text of createReadStream(log)) process.stdout.write(text);
  rmSync(log);
  return status === 0;
}

async function failuresOn(platform: string, given: string[]): Promise<string[]> {
  const [system, kind] = platform.split("-");
  const isExecutable = kind === "executable";
  const runtime = isExecutable ? "bun" : kind;
  const launcher = LAUNCHERS[system]();
  const executable = isExecutable ? compile(system) : "";
  const failures = [];
  const command = [...launcher, programOf(`${system}-${runtime}` as Build), ...TEST_COMMANDS[runtime]];
  for (const file of given.length > 0 ? given : globSync(isExecutable ? EXECUTABLE_TESTS : LIBRARY_TESTS).sort()) {
    console.log(`\n== ${platform}: ${file}`);
    // The tests in tests/platforms/ run here, and compare the two executables.
    const passed = isExecutable && file.includes("tests/platforms/")
      ? await passes([process.execPath, ...TEST_COMMANDS.deno, file], {
        TENSORFILE: compile(),
        FOREIGN_TENSORFILE: JSON.stringify([...launcher, executable]),
        FOREIGN_JOBS: JSON.stringify([...launcher, compile(system, "tests/engine/jobs.ts")]),
      })
      : await passes([...command, `./${file}`], {
        TENSORFILE: executable && (system === "windows" ? "Z:" : "") + executable,
      });
    if (!passed) failures.push(`${platform}: ${file}`);
  }
  return failures;
}

const [wanted, ...files] = process.argv.slice(2);
const failures = [];
const chosen = PLATFORMS.filter((name) => !wanted || name === wanted || name.startsWith(`${wanted}-`));
if (chosen.length === 0) throw new Error(`Give one of ${PLATFORMS.join(", ")}.`);
for (const platform of chosen) failures.push(...await failuresOn(platform, files));
console.log(failures.length > 0 ? `\nFailed:\n${failures.join("\n")}` : `\nPassed on ${chosen.join(", ")}.`);
process.exitCode = Number(failures.length > 0);

// Times contenders side by side, each run in a fresh process.
//
// A contender that times itself finishes its imports, prints {anonymous}, and waits for a line. It then does the job, and
// prints {ms, anonymous}. If the line was "check", it goes on to print a {digest} of its result.
import assert from "node:assert/strict";
import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, rmSync } from "node:fs";
import { createInterface } from "node:readline";
import { peer } from "../tools/peers.ts";
import { limitProgram, OUTPUT } from "./inputs.ts";

export interface Contender {
  readonly name: string;
  readonly command: readonly string[];
  /** The files or folders that it reads. */
  readonly reads: readonly string[];
  /** For a whole process: how it should end, if not with 0. */
  readonly status?: number;
  /** For a slow peer: it is timed in the first timed round alone, and its memory is not measured. */
  readonly runsOnce?: boolean;
}

export interface Contest {
  readonly contenders: readonly Contender[];
  readonly cold?: boolean;
  /** Whether the inputs fit in the cache beside any job, so that they need to be read into it only once. */
  readonly staysCached?: boolean;
  /** Memory to touch just before each run, since a virtual machine is slow on pages that it has not used lately. */
  readonly primeBytes?: number;
  /** For whole processes: a digest of what a run has left in OUTPUT. */
  readonly digestOutput?: () => unknown;
}

export interface Result {
  readonly name: string;
  readonly times: number[];
  /** The peak of anonymous memory: in process, above what the imports and the set-up took. */
  anonymous: number;
  /** The most threads that the process had. */
  threads: number;
}

type Run = Pick<Result, "anonymous" | "threads"> & { ms: number; digest: unknown };

/** Starts a contender, with a way to wait for its next line. */
export function startContender(
  [program, ...args]: readonly string[],
): { child: ChildProcess; line(): Promise<string | undefined> } {
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "inherit"] });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  return { child, line: async () => (await lines.next()).value };
}

/** Samples a process until the returned function is called, which gives the peaks. */
function watch({ pid }: ChildProcess): () => Pick<Result, "anonymous" | "threads"> {
  const peaks = { anonymous: 0, threads: 0 };
  const timer = setInterval(() => {
    try {
      const status = readFileSync(`/proc/${pid}/status`, "utf8");
      peaks.anonymous = Math.max(peaks.anonymous, 1024 * Number(/RssAnon:\s+(\d+)/.exec(status)?.[1] ?? 0));
      peaks.threads = Math.max(peaks.threads, Number(/Threads:\s+(\d+)/.exec(status)?.[1] ?? 0));
    } catch {
      // It has exited.
    }
  }, 2);
  return () => {
    clearInterval(timer);
    return peaks;
  };
}

function forFiles(paths: readonly string[], script: string): void {
  if (paths.length > 0) {
    execFileSync("find", ["-L", ...paths, "-type", "f", "-exec", "sh", "-c", script, "{}", ";"], { stdio: "ignore" });
  }
}

/** Empties the page cache of `paths`. */
function evict(paths: readonly string[]): void {
  forFiles(paths, 'dd if="$0" iflag=nocache count=0');
}

function prepare({ reads }: Contender, { cold, staysCached }: Contest, isFirst: boolean): void {
  rmSync(OUTPUT, { recursive: true, force: true });
  execFileSync("sync");
  if (cold) evict(reads);
  else if (isFirst || !staysCached) forFiles(reads, 'cat "$0"');
}

function prime({ primeBytes }: Contest): void {
  if (primeBytes) execFileSync(limitProgram(), ["prime", "", String(Math.round(primeBytes))]);
}

async function runInProcess(
  contender: Contender,
  contest: Contest,
  check: boolean,
): Promise<Run> {
  const { child, line } = startContender(contender.command);
  const exited = once(child, "close");
  const before = JSON.parse(await line() ?? "");
  prime(contest);
  const peak = check ? watch(child) : () => ({ anonymous: 0, threads: 0 });
  child.stdin!.end(check ? "check\n" : "go\n");
  const after = JSON.parse(await line() ?? "");
  const { anonymous, threads } = peak();
  const { digest } = JSON.parse(await line() ?? "{}");
  await exited;
  return { ms: after.ms, anonymous: Math.max(anonymous, after.anonymous) - before.anonymous, threads, digest };
}

async function runWhole(
  { command, status: expected = 0 }: Contender,
  contest: Contest,
  check: boolean,
): Promise<Run> {
  prime(contest);
  if (check) {
    const child = spawn(command[0], command.slice(1), { stdio: ["ignore", "ignore", "inherit"] });
    const peak = watch(child);
    const [status] = await once(child, "close");
    const peaks = peak();
    assert.equal(status, expected, command.join(" "));
    return { ms: NaN, ...peaks, digest: contest.digestOutput!() };
  }
  const quoted = command.map((word) => `'${word.replaceAll("'", "'\\''")}'`).join(" ");
  const report = `${OUTPUT}.json`;
  execFileSync(peer("hyperfine"), [
    "-N",
    ...expected === 0 ? [] : ["-i"],
    "--runs",
    "1",
    "--export-json",
    report,
    quoted,
  ], { stdio: "ignore" });
  return {
    ms: 1000 * JSON.parse(readFileSync(report, "utf8")).results[0].median,
    anonymous: NaN,
    threads: NaN,
    digest: undefined,
  };
}

/** A first, untimed round warms up, measures memory and compares the results. The timed rounds are interleaved. */
export async function measure(contest: Contest, runs: number): Promise<Result[]> {
  const { contenders } = contest;
  const run = contest.digestOutput ? runWhole : runInProcess;
  const digests = new Map<string, unknown>();
  const results = contenders.map(({ name }): Result => ({ name, times: [], anonymous: NaN, threads: NaN }));
  // How a file entered the page cache affects the speed of reading it, so drop what earlier jobs left there.
  evict([...new Set(contenders.flatMap(({ reads }) => reads))]);
  for (let round = 0; round <= runs; round++) {
    for (const [i, contender] of contenders.entries()) {
      if (contender.runsOnce && round !== 1) continue;
      prepare(contender, contest, round === 0 || contender.runsOnce === true);
      const { ms, digest, ...peaks } = await run(contender, contest, round === 0);
      if (round > 0) results[i].times.push(ms);
      else Object.assign(results[i], peaks);
      if (digest !== undefined) digests.set(contender.name, digest);
    }
  }
  rmSync(OUTPUT, { recursive: true, force: true });
  assert(new Set(digests.values()).size <= 1, `The contenders' results differ: ${JSON.stringify([...digests])}`);
  return results;
}

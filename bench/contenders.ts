import { statSync } from "node:fs";
import { join } from "node:path";
import { nodes, peer } from "../tools/peers.ts";
import { type BenchModel, BUN, DENO, EXECUTABLE, limitProgram } from "./inputs.ts";
import type { Contender, Contest, Result } from "./measure.ts";

/** We should be `factor` times as fast as the best of the contenders whose names match, give or take `slackMs`. */
export type SpeedTarget = readonly [peers: RegExp, factor: number, ours?: RegExp, slackMs?: number];

/** One row of the benchmark. Its files are made only if it is run. */
export interface Benchmark {
  readonly title: string;
  readonly targets: readonly SpeedTarget[];
  /** The number of rounds, for a job so short that more than the usual cost little. */
  readonly runs?: number;
  /** Targets that are not times: what was found, and whether that is good enough. */
  checks?(results: readonly Result[]): (readonly [string, boolean])[];
  /** A contest that has started a server is disposed of. */
  contest(): Contest | Promise<Contest & AsyncDisposable>;
}

export const OURS = /^(Deno|Bun|executable)$/;

const LOADERS = {
  "torch": ["torch.load", "pt"],
  "torch-mmap": ["torch.load mmap", "pt"],
  "pickle": ["pickle.load", "pkl"],
  "mmap": ["safetensors mmap"],
  "pread": ["safetensors pread"],
} as const;

/** Our library on both runtimes. */
export function library(work: string, path: string, ...args: string[]): Contender[] {
  return Object.entries({ Deno: DENO, Bun: BUN })
    .map(([name, runtime]) => ({ name, command: [...runtime, "bench/ours.ts", work, path, ...args], reads: [path] }));
}

/** `contenders` with `suffix` after their names, so that one of our jobs can be compared with another. */
export function renamed(suffix: string, contenders: readonly Contender[]): Contender[] {
  return contenders.map((one) => ({ ...one, name: `${one.name}, ${suffix}` }));
}

/** Our own among `contenders`, run from the checkout of an earlier commit at `root`. */
export function atEarlierCommit(root: string, contenders: readonly Contender[]): Contender[] {
  const isOwn = (word: string): boolean => /^(bench\/ours\.ts|src\/cli\/main\.ts|dist\/tensorfile)$/.test(word);
  return renamed("before", contenders.filter(({ name }) => /^(Deno|Bun|Node|executable)$/.test(name)))
    .map((one) => ({ ...one, command: one.command.map((word) => isOwn(word) ? join(root, word) : word) }));
}

/** The Deno contender's job on each version of Node. A command runs from the package's JavaScript. */
export function onNode(contenders: readonly Contender[]): Contender[] {
  const deno = contenders.find(({ name }) => name === "Deno");
  return Object.entries(deno ? nodes() : {}).map(([version, node]) => ({
    ...deno!,
    name: `Node ${version}`,
    command: deno!.command.filter((word) => !DENO.slice(1).includes(word))
      .map((word) => word === DENO[0] ? node : word.replace(/^(src\/cli\/main)\.ts$/, "dist/js/$1.js")),
  }));
}

/** Targets that compare Deno, Bun and the executable each with the contender of the same name plus `suffix`. */
export function pairwise(suffix: string, factor: number, slackMs = 0): SpeedTarget[] {
  return ["Deno", "Bun", "executable"].map((
    name,
  ) => [new RegExp(`^${name}, ${suffix}$`), factor, new RegExp(`^${name}$`), slackMs]);
}

/** Our command line, in its three forms. */
export function commandLine(args: string[], reads: string[]): Contender[] {
  return Object.entries({
    Deno: [...DENO, "src/cli/main.ts"],
    Bun: [...BUN, "src/cli/main.ts"],
    executable: [EXECUTABLE],
  })
    .map(([name, program]) => ({ name, command: [...program, ...args], reads }));
}

/** A job of peers.py with one loader. */
export function python(
  work: string,
  loader: keyof typeof LOADERS,
  model: BenchModel | string,
  ...args: string[]
): Contender {
  const [name, form] = LOADERS[loader];
  const fileOf = (subject: BenchModel): string => form ? subject.as(form) : subject.path;
  const path = typeof model === "string" ? model : fileOf(model);
  return { name, command: [peer("python"), "bench/peers.py", work, loader, path, ...args], reads: [path] };
}

/** A job of peers.py with every loader. */
export function allLoaders(work: string, model: BenchModel, withPickle: boolean): Contender[] {
  return (Object.keys(LOADERS) as (keyof typeof LOADERS)[]).filter((loader) => withPickle || loader !== "pickle").map((
    loader,
  ) => python(work, loader, model));
}

/** Each of `peers` as it comes, and with PyTorch's huge pages switched on. */
export function alsoTuned(...peers: Contender[]): Contender[] {
  return peers.flatMap((
    one,
  ) => [one, { ...one, name: `${one.name}, tuned`, command: ["env", "THP_MEM_ALLOC_ENABLE=1", ...one.command] }]);
}

const LIMITS = {
  copy: "memory copy",
  double: "the cast in C",
  halve: "the cast in C",
  gather: "the gather in C",
  read: "disk read",
  write: "disk write",
} as const;

/** The machine's own rate for `byteLength` bytes. */
export function limit(mode: keyof typeof LIMITS, path: string, byteLength: number = statSync(path).size): Contender {
  return {
    name: `limit: ${LIMITS[mode]}`,
    command: [limitProgram(), mode, path, String(Math.round(byteLength))],
    reads: mode === "write" ? [] : [path],
  };
}

// The benchmark's files, each made when it is first needed and then kept.
import { execFileSync } from "node:child_process";
import { existsSync, mkdirSync, renameSync, statSync } from "node:fs";
import { join } from "node:path";
import { CACHE } from "../tools/installed.ts";
import { peer, realModel } from "../tools/peers.ts";

export const FOLDER = join(CACHE, "bench");

/** Where contenders write. It is deleted before each run. */
export const OUTPUT = join(FOLDER, "output");
export const DENO = ["node_modules/.bin/deno", "run", "-A"];
export const BUN = ["node_modules/.bin/bun"];
export const EXECUTABLE = "dist/tensorfile";

/** The file `name`, which `command` makes if it is not there yet. */
export function made(name: string, command: (path: string) => string[]): string {
  const path = join(FOLDER, name);
  if (existsSync(path)) return path;
  mkdirSync(FOLDER, { recursive: true });
  console.error(`making ${name}`);
  const [program, ...args] = command(`${path}.part`);
  execFileSync(program, args, { stdio: ["ignore", "ignore", "inherit"] });
  renameSync(`${path}.part`, path);
  execFileSync("sync");
  return path;
}

/** A file from make_inputs.py. */
export function input(name: string, kind: string, ...args: string[]): string {
  return made(name, (path) => [peer("python"), "bench/make_inputs.py", kind, path, ...args]);
}

/** This project as it was at `commit`, with its executable built. */
export function treeAt(commit: string): string {
  const script =
    'mkdir -p "$1" && git archive "$0" | tar -x -C "$1" && ln -sfn "$PWD/node_modules" "$1" && cd "$1" && ' +
    "node_modules/.bin/deno task compile";
  return made(`tree-${commit}`, (path) => ["sh", "-c", script, commit, path]);
}

/** The compiled limit.c. */
export function limitProgram(): string {
  return made(
    `limit-${statSync("bench/limit.c").mtimeMs}`,
    (path) => ["cc", "-O3", "-march=native", "-pthread", "bench/limit.c", "-o", path],
  );
}

/** One model in the forms that the contenders load. */
export class BenchModel {
  readonly name: string;
  #path: string | undefined;

  /** `1b`, `7b`, `many`, or `real`. */
  constructor(name: string) {
    this.name = name;
  }

  get path(): string {
    this.#path ??= this.name === "real"
      ? join(realModel("google/flan-t5-base"), "model.safetensors")
      : input(`${this.name}.safetensors`, this.name);
    return this.#path;
  }

  get byteLength(): number {
    return statSync(this.path).size;
  }

  /** The model as `sharded`, or as a kind of make_inputs.py. */
  as(kind: string): string {
    if (kind === (this.name === "real" ? "float32" : "bfloat16")) return this.path;
    if (kind !== "sharded") return input(`${this.name}.${kind}`, kind, this.path);
    return made(`${this.name}.sharded`, (path) => [peer("python"), "bench/scripts.py", "shard", this.path, path]);
  }
}

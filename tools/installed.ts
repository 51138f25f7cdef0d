// Programs for tests and benchmarks. They are installed once, outside the repository.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import process from "node:process";

export const CACHE: string = join(process.env.XDG_CACHE_HOME ?? join(homedir(), ".cache"), "tensorfile");

export function call(program: string, ...args: string[]): void {
  execFileSync(program, args, { stdio: ["ignore", "inherit", "inherit"] });
}

/** The folder for `what`, which `install` fills the first time. */
export function installed(name: string, what: string, install: (folder: string) => void): string {
  const folder = join(CACHE, `${name}-${createHash("sha256").update(what).digest("hex").slice(0, 8)}`);
  if (existsSync(join(folder, "complete"))) return folder;
  mkdirSync(folder, { recursive: true });
  install(folder);
  writeFileSync(join(folder, "complete"), "");
  return folder;
}

/** The path of `program` in the npm package `name`, which ends in its version. */
export function fromNpm(label: string, name: string, program: string): string {
  // Without --force, npm refuses a package for another system.
  const folder = installed(label, name, (to) => call("npm", "install", "--force", "--ignore-scripts", "-C", to, name));
  return join(folder, "node_modules", name.replace(/@[\d.]+$/, ""), program);
}

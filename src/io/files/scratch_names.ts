// The hidden files of a writer. Each name says which process made it, so that a later writer can tell if it was killed.
import process from "node:process";
import { readFileSync, readlinkSync, rmSync } from "node:fs";
import { isAllowed } from "../../../ffi/runtime.ts";
import { codeOf } from "./system_error.ts";

/** A new file on its way to its real name, an old one that has been set aside, or a claim on the folder. */
export type ScratchKind = "tmp" | "old" | "lock";

/**
 * The list of the renames that are under way in a folder. It has one name, so that a reader needs one `stat` to find
 * it.
 */
export const JOURNAL_NAME = ".tensorfile-journal";

/** What the name of such a file says. */
export interface Scratch {
  readonly kind: ScratchKind;
  /** The same for all files of one process. */
  readonly owner: string;
}

/** The machine, the process, and a random part. No loader's pattern matches it. */
const SCRATCH_NAME = /^\.tensorfile-([0-9a-f-]{17})[0-9a-f-]{19}\.(tmp|old|lock)$/;
const UNKNOWN_MACHINE = "00000000";

let machine: string | undefined;

function hex(value: number): string {
  return value.toString(16).padStart(8, "0");
}

/** The same for all processes that can see each other's ids. Containers on one kernel cannot, and get different tags. */
function machineTag(): string {
  machine ??= computeMachineTag();
  return machine;
}

function computeMachineTag(): string {
  try {
    if (!["run", "sys", "read"].every((name) => isAllowed({ name }))) return UNKNOWN_MACHINE;
    const text = process.platform === "linux"
      ? readFileSync("/proc/sys/kernel/random/boot_id", "utf8") + readlinkSync("/proc/self/ns/pid")
      : process.getBuiltinModule("node:os").hostname();
    return hex([...text].reduce((hash, letter) => Math.imul(hash ^ letter.charCodeAt(0), 16777619) >>> 0, 1));
  } catch {
    return UNKNOWN_MACHINE;
  }
}

/** A hidden name that no other file has. */
export function scratchName(kind: ScratchKind): string {
  return `.tensorfile-${machineTag()}-${hex(process.pid)}-${
    crypto.randomUUID().replaceAll("-", "").slice(-18)
  }.${kind}`;
}

/** Reads such a name. Any other gives `undefined`. */
export function parseScratchName(name: string): Scratch | undefined {
  const [, owner, kind] = SCRATCH_NAME.exec(name) ?? [];
  return owner === undefined ? undefined : { owner, kind: kind as ScratchKind };
}

/** Whether `name` is that of a new file. A download puts the file's hash before it, and another ending after it. */
export function containsScratchName(name: string): boolean {
  return parseScratchName(name.replace(/^[0-9a-f]*|\.incomplete$/g, "")) !== undefined;
}

/** Whether the process `owner` is running, or `undefined` if that cannot be seen from here. */
export function isRunning(owner: string): boolean | undefined {
  const [tag, id] = owner.split("-");
  const pid = parseInt(id, 16);
  if (tag === UNKNOWN_MACHINE || tag !== machineTag() || !(pid > 0)) return undefined;
  try {
    process.kill(pid, 0);
    // A killed process stays listed until its parent has waited for it.
    return process.platform !== "linux" || !/\) Z [^)]*$/.test(readFileSync(`/proc/${pid}/stat`, "utf8"));
  } catch (error) {
    return codeOf(error) === "ESRCH" ? false : undefined;
  }
}

/** Deletes a file that a dead writer has left. */
export function removeIfAllowed(path: string): void {
  try {
    rmSync(path, { force: true });
  } catch {
    // It is another user's.
  }
}

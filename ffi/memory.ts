import { addressOf, linuxCall, native } from "./libc.ts";
import { isAllowed, nodeProcess } from "./runtime.ts";

/** Where `struct sysinfo` has the memory and the swap, in words of 64 bits. There, its unit is the byte. */
const TOTAL_RAM = 4;
const TOTAL_SWAP = 8;
const SYSINFO_WORDS = 16;

/** The most that this process could ever fill: the memory of the machine or the container, with swap. */
export function memoryBytes(): number {
  const mayAsk = nodeProcess() && isAllowed({ name: "sys", kind: "systemMemoryInfo" });
  const limit = mayAsk && nodeProcess()!.constrainedMemory() || Infinity;
  const libc = native();
  const info = new BigUint64Array(SYSINFO_WORDS);
  if (libc && linuxCall(libc, "sysinfo")?.(addressOf(libc, info)) === 0) {
    return Math.min(limit, Number(info[TOTAL_RAM])) + Number(info[TOTAL_SWAP]);
  }
  // The swap is not known, so allow as much again.
  return mayAsk ? 2 * Math.min(limit, nodeProcess()!.getBuiltinModule("node:os").totalmem()) : Infinity;
}

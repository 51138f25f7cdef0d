// One copy of a model serves any number of Workers and processes: each maps the file, and the system shares the pages.
// Send the path, never a tensor, which postMessage would copy.
//
//   deno run -A examples/share.ts MODEL
import { execFile } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import process from "node:process";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { parentPort, Worker, workerData } from "node:worker_threads";
import { crc32 } from "node:zlib";
import { open } from "../mod.ts";

/** The memory that belongs to this process alone, as Linux counts it. */
function ownMegabytes(): number {
  return Number(/RssAnon:\s+(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))![1]) / 1000;
}

/** Holds the whole model, and looks at every byte. */
function work(path: string): string {
  const before = ownMegabytes();
  const tensors = [...open(path)].map(([, { bytes }]) => bytes);
  const checksum = tensors.reduce((sum, bytes) => crc32(bytes, sum), 0);
  const held = tensors.reduce((sum, { length }) => sum + length, 0);
  return `holds ${Math.round(held / 1e6)} MB with the checksum ${checksum}, in ${
    Math.round(ownMegabytes() - before)
  } MB of its own`;
}

async function inWorker(path: string): Promise<string> {
  const [line] = await once(new Worker(new URL(import.meta.url), { workerData: path }), "message");
  return line;
}

async function inProcess(path: string): Promise<string> {
  const args = [..."Deno" in globalThis ? ["run", "-A"] : [], fileURLToPath(import.meta.url), path, "--child"];
  return (await promisify(execFile)(process.execPath, args)).stdout.trim();
}

const [path, role] = process.argv.slice(2);
if (parentPort) {
  parentPort.postMessage(work(workerData));
} else if (role === "--child") {
  console.log(work(path));
} else {
  for (const line of await Promise.all([inWorker(path), inWorker(path)])) console.log(`A Worker ${line}`);
  for (const line of await Promise.all([inProcess(path), inProcess(path)])) console.log(`A process ${line}`);
}

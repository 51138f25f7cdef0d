// A thread of the pool. `deno task generate` bundles it into src/generated/worker.ts.
import { borrow, canLend, copyFrom } from "../../ffi/loan.ts";
import { nodeProcess } from "../../ffi/runtime.ts";
import type { Input, Read } from "../tensor/read.ts";
import { workspace } from "../tensor/workspace.ts";
import { checkedReader } from "./digests.ts";
import { mappedReader } from "./ranges.ts";
import { descriptorInput, type Handle, stampOf } from "./source.ts";
import { runTask } from "./task.ts";
import type { TaskReply, WorkerSetup } from "./thread.ts";
import type { WorkerRequest } from "./work_item.ts";

interface ParentPort {
  addEventListener(type: "message", listener: (event: { data: WorkerRequest | WorkerSetup }) => void): void;
  postMessage(reply: TaskReply, transfer: ArrayBufferLike[]): void;
}

const port =
  ("postMessage" in globalThis
    ? globalThis
    : nodeProcess()!.getBuiltinModule("node:worker_threads").parentPort) as unknown as ParentPort;

/** The calling thread does a failed task again, and reports what it finds. So errors here need no message. */
function must(succeeded: boolean): void {
  if (!succeeded) throw new Error();
}

function fileReader({ path, stamp }: { path: string; stamp: string }, opened: number[]): Read {
  const fs = nodeProcess()!.getBuiltinModule("node:fs");
  const fd = fs.openSync(path, fs.constants.O_RDONLY | fs.constants.O_NONBLOCK);
  opened.push(fd);
  must(stampOf(fs.fstatSync(fd)) === stamp);
  return (target, byteOffset) => must(fs.readSync(fd, target, 0, target.length, byteOffset) === target.length);
}

function inputFor(handle: Handle, opened: number[]): Input {
  if ("fd" in handle) return descriptorInput(handle.fd, () => must(false));
  if ("path" in handle) return fileReader(handle, opened);
  if ("shared" in handle) return handle.shared;
  if ("staged" in handle) return mappedReader(inputFor(handle.staged, opened), handle.map);
  if ("checked" in handle) return checkedReader(inputFor(handle.checked, opened), handle.sums, () => new Error());
  if (handle.isPrivate) return borrow(handle);
  return (target, byteOffset) =>
    must(byteOffset + target.length <= handle.byteLength && copyFrom(handle.address + byteOffset, target));
}

function answer({ task, handles, target }: WorkerRequest): TaskReply {
  const opened: number[] = [];
  try {
    const inputs = handles.map((handle) => inputFor(handle, opened));
    return { outcome: runTask(task, (index) => inputs[index], target) };
  } catch {
    return null;
  } finally {
    for (const fd of opened) nodeProcess()!.getBuiltinModule("node:fs").closeSync(fd);
  }
}

function send(reply: TaskReply): void {
  port.postMessage(reply, reply?.outcome instanceof Uint8Array ? [reply.outcome.buffer] : []);
  Atomics.add(setup.messages, 0, 1);
}

let setup: WorkerSetup;
let requests = 0;

port.addEventListener("message", ({ data }) => {
  if ("task" in data) {
    const number = requests++;
    if (Atomics.compareExchange(setup.claims, 0, number, number + 1) === number) send(answer(data));
    return;
  }
  setup = data;
  workspace(setup.kernels);
  // Any message says that the thread is ready.
  send(null);
});

canLend();

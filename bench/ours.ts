// ours.ts WORK PATH [ARGUMENT...]: one timed job, by the protocol in measure.ts.
import { mkdirSync, readFileSync, readSync } from "node:fs";
import process from "node:process";
import { crc32 } from "node:zlib";
import { type Dtype, type Model, open, save, Tensor } from "../mod.ts";
import { statistics } from "../src/ops/mod.ts";

type Timing = [ms: number, digest: () => number | undefined];

const [work, path, ...rest] = process.argv.slice(2);

function crc(tensors: Iterable<readonly [string, Tensor]>): number {
  return Iterator.from(tensors).reduce((sum, [, tensor]) => sum + crc32(tensor.bytes), 0);
}

function names(): string[] {
  using model = open(path);
  return [...model.keys()];
}

function views(): [string, Tensor][] {
  using model = open(path);
  return [...model];
}

function touch(): number {
  let sum = 0;
  for (const [, { bytes }] of views()) for (let i = 0; i < bytes.length; i += 4096) sum += bytes[i];
  return sum;
}

function take(): (call: number) => Tensor {
  const table = open(path).get(rest[0]);
  const [height, width] = table.shape;
  const length = Number(rest[1]);
  const batches = Array.from(
    { length: 64 },
    (_, batch) => Array.from({ length }, (_, i) => (batch * 1000 + i) * 2654435761 % height),
  );
  const out = new Tensor("F32", [length, width], new Float32Array(length * width));
  return (call) => table.take(batches[call % 64], { out });
}

async function once<T>(job: () => T | Promise<T>, digest: (result: T) => number | undefined): Promise<Timing> {
  const start = performance.now();
  const result = await job();
  return [performance.now() - start, () => digest(result)];
}

async function repeated<T>(job: (call: number) => T | Promise<T>, digest: (result: T) => number): Promise<Timing> {
  const times: number[] = [];
  for (const end = performance.now() + 1000; performance.now() < end || times.length < 5;) {
    const start = performance.now();
    const result = job(times.length);
    if (result instanceof Promise) await result;
    times.push(performance.now() - start);
  }
  const first = await job(0);
  return [times.sort((a, b) => a - b)[times.length >> 1], () => digest(first)];
}

function anonymous(): number {
  return 1024 * Number(/RssAnon:\s+(\d+)/.exec(readFileSync("/proc/self/status", "utf8"))![1]);
}

function awaitLine(): string {
  const line = new Uint8Array(16);
  for (;;) {
    try {
      return new TextDecoder().decode(line.subarray(0, readSync(0, line))).trim();
    } catch (error) {
      // Node makes its input non-blocking.
      if ((error as { code?: string }).code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
    }
  }
}

/** The host's half of a load to a GPU: the staging buffers are filled, but never uploaded. */
async function slabs(): Promise<() => Promise<void>> {
  const { layOut, pump, SLAB_BYTES } = await import("../src/cuda/pipeline.ts");
  const { ioLanes } = await import("../src/engine/tuning.ts");
  const { allocate } = await import("../ffi/mapping.ts");
  return () => {
    const layout = layOut(open(path));
    const idle: { bytes: Uint8Array }[] = [];
    const take = (): { bytes: Uint8Array } => idle.shift() ?? { bytes: allocate(SLAB_BYTES) };
    return pump(layout, { lanes: ioLanes(), take, send() {}, giveBack: (slab) => void idle.push(slab) }, {});
  };
}

/** Adds a simulated round trip, in milliseconds, to each request. */
async function distant(url: string, init: RequestInit): Promise<Response> {
  if (rest[0] !== "0") await new Promise((resolve) => setTimeout(resolve, Number(rest[0])));
  return await fetch(url, init);
}

/** Jobs that import further modules. Those are loaded only for them, so that they do not affect other timings. */
async function prepare(): Promise<(() => Promise<Iterable<[string, Tensor]> | number | void>) | undefined> {
  if (work === "slabs") return await slabs();
  if (work === "gpu") {
    const loader = new (await import("../src/cuda/mod.ts")).DeviceLoader();
    return async () => (await loader.load(open(path))).entries().map(([name, tensor]) => [name, tensor.toHost()]);
  }
  if (work.startsWith("remote")) {
    const { openRemote } = await import("../src/remote.ts");
    return async () =>
      work === "remote" ? await (await openRemote(path)).read() : (await openRemote(path, { fetch: distant })).size;
  }
  if (work === "hub-list") {
    const { parseSafetensorsMetadata } = await import("@huggingface/hub");
    return async () => {
      const parsed = await parseSafetensorsMetadata({ repo: "o/r", hubUrl: path, fetch: distant as typeof fetch });
      return parsed.sharded ? Object.keys(parsed.index.weight_map!).length : 0;
    };
  }
  if (!work.startsWith("verif")) return undefined;
  const { readKey, verified, verify } = await import("../src/integrity/mod.ts");
  const key = readKey(rest[0]);
  if (work === "verify") return async () => void await verify(open(path), { key });
  return async () =>
    void await verified(open(path), { key }).read({ names: rest.length > 1 ? rest.slice(1) : undefined });
}

/** The model for a cast or a slice: with "after-get", one whose tensors have all been handed out. */
async function opener(): Promise<() => Model> {
  if (rest.includes("checkpoint")) {
    const { openCheckpoint } = await import("../src/convert.ts");
    return () => openCheckpoint(path, { checkCrcs: false });
  }
  if (!rest.includes("after-get")) return () => open(path);
  const model = open(path);
  for (const [, { bytes }] of model) void bytes;
  return () => model;
}

/** Casts the model into several files at once. */
async function saveMany(): Promise<void> {
  mkdirSync(rest[0]);
  const jobs = Array.from(
    { length: Number(rest[1]) },
    (_, i) => save(`${rest[0]}/${i}`, open(path).select({ dtype: "F16" })),
  );
  await Promise.all(jobs);
}

const prepared = await prepare();
const opened = await opener();
const count = (list: unknown[]): number => list.length;
const tensorsToSave = () => rest.includes("mapped") ? views() : open(path).read();
const saved = work === "save" ? await tensorsToSave() : [];
const lookUp = work === "take" ? take() : undefined;
const WORKS: Record<string, () => Timing | Promise<Timing>> = {
  "list": () => once(names, count),
  "list-again": () => repeated(names, count),
  "views": () => once(views, crc),
  "views-again": () => repeated(views, count),
  "touch": () => once(touch, (sum) => sum),
  "read": () => once(() => open(path).read(), crc),
  "read-again": () => repeated(() => open(path).read(), crc),
  "save": () => once(() => save(rest[0], saved), () => crc(open(rest[0]))),
  "cast": () => once(() => opened().read({ dtype: () => rest[0] as Dtype }), crc),
  "rank": () => once(() => opened().read({ split: { rank: 1, worldSize: 4, axis: Number(rest[0]) } }), crc),
  "saves": () => once(saveMany, () => crc(open(`${rest[0]}/0`))),
  "take": () => repeated(lookUp!, (rows) => crc32(rows.bytes)),
  "stats": () =>
    once(() => statistics(open(path)), (all) => all.values().reduce((most, { max }) => Math.max(most, max), 0)),
  "hold": () => {
    const held = views();
    for (const [, { bytes }] of held) crc32(bytes);
    console.log("held");
    awaitLine();
    return [0, () => held.length];
  },
};

console.log(JSON.stringify({ anonymous: anonymous() }));
const check = awaitLine() === "check";
const [ms, digest] = prepared
  ? await once(prepared, (result) => typeof result === "object" ? crc(result) : result ?? undefined)
  : await WORKS[work]();
console.log(JSON.stringify({ ms, anonymous: anonymous() }));
if (check) console.log(JSON.stringify({ digest: digest() }));

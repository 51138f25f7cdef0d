// A file that changes under a job, whether or not its tensors have been handed out.
import assert from "node:assert/strict";
import { closeSync, openSync, readFileSync, rmSync, truncateSync, utimesSync, writeFileSync, writeSync } from "node:fs";
import { test } from "node:test";
import { createWriter, deserialize, open, save, serialize } from "../../mod.ts";
import { layOut, pump, SLAB_BYTES } from "../../src/cuda/pipeline.ts";
import { hashes } from "../../src/integrity/mod.ts";
import { average, diff, statistics } from "../../src/ops/mod.ts";
import { assertSameTensors, MAPPING, rawFile, scratch } from "../support.ts";
import { eagerPool } from "./jobs.ts";

const CHANGED = { code: "file-changed" };

function weightsOf(length, value) {
  return { a: new Float32Array(length).fill(value), b: new Float32Array(length).fill(value) };
}

/** Writes a file that is old enough for any later write to show in its time. */
function writeOld(path, bytes) {
  writeFileSync(path, bytes);
  utimesSync(path, 1e9, 1e9);
  return path;
}

function rewrite(path, bytes) {
  const fd = openSync(path, "r+");
  writeSync(fd, bytes);
  closeSync(fd);
}

const CHANGES = {
  "cut short": (path) => truncateSync(path, 0),
  "rewritten": (path, length) => rewrite(path, serialize(weightsOf(length, 2))),
};

/** The ways in which a model can have given out its tensors. */
const HANDOUTS = {
  "none": () => {},
  "all": (model) => [...model].map(([, { bytes }]) => bytes),
  "edited": (model) => [...model].map(([, { data }]) => data.fill(5, 0, 1)),
};

/** The host half of a load to a GPU. */
function fillSlabs(model, options) {
  const slab = { bytes: new Uint8Array(SLAB_BYTES) };
  return pump(layOut(model), { lanes: 1, take: () => slab, send() {}, giveBack() {} }, options);
}

/** Each takes a model, the options of a job, and a path to write to. */
const JOBS = {
  read: (model, job) => model.read(job),
  cast: (model, job) => model.read({ dtype: "F64", ...job }),
  slices: (model, job) => model.read({ slices: () => [[null, null, -1]], ...job }),
  save: (model, job, out) => save(out, model, job),
  stream: (model, job) => save(new WritableStream(), model, job),
  statistics: (model, job) => statistics(model, job),
  diff: (model, job) => diff(model, model.select({ dtype: "F64" }), job),
  average: (model, job) => average([model, model]).read(job),
  gpu: fillSlabs,
};
/** These are over before they report progress. */
const QUICK_JOBS = {
  serialize: (model) => serialize(model),
  slice: (model) => model.slice("b", [1, 3]),
  "get of a cast": (model) => model.select({ dtype: "F64" }).get("b"),
  snapshot: (model, _, out) => save(out, model, { snapshot: true }),
  hashes: (model) => hashes(model),
};

for (const [change, apply] of Object.entries(CHANGES)) {
  test(`a file that is ${change} before a job is file-changed`, async () => {
    using at = scratch();
    for (const length of [4, 300_000]) {
      for (const [handouts, handOut] of Object.entries(HANDOUTS)) {
        for (const mmap of [true, false]) {
          using model = open(writeOld(at("m"), serialize(weightsOf(length, 1))), { mmap });
          handOut(model);
          apply(at("m"), length);
          for (const [name, job] of Object.entries({ ...JOBS, ...QUICK_JOBS })) {
            const what = `${name} of ${length} values, handouts: ${handouts}, mmap: ${mmap}`;
            await assert.rejects(async () => await job(model, {}, at("out")), CHANGED, what);
          }
        }
      }
    }
  });

  test(`so is one that is ${change} during a job, on workers too`, async () => {
    using at = scratch();
    using _ = await eagerPool();
    const length = 2 ** 22;
    const file = serialize({ ...weightsOf(length, 1), c: new Float32Array(length) });
    const page = new Uint8Array(4096);
    for (const [handouts, handOut] of Object.entries(HANDOUTS)) {
      for (const [name, job] of Object.entries(JOBS)) {
        using model = open(writeOld(at("m"), file));
        handOut(model);
        // A job that has read all by its first report is right to succeed, so the change also comes as it starts.
        const changeFile = () => change === "cut short" ? apply(at("m")) : rewrite(at("m"), page);
        const running = job(model, { onProgress: changeFile }, at("out"));
        if (["statistics", "diff"].includes(name)) changeFile();
        await assert.rejects(running, CHANGED, `${name}, handouts: ${handouts}`);
      }
    }
  });

  test(
    `mapped tensors of a file that is ${change} are not written, even once their model is closed`,
    MAPPING,
    async () => {
      using at = scratch();
      for (const length of [4, 300_000]) {
        const model = open(writeOld(at("m"), serialize(weightsOf(length, 1))));
        const b = model.get("b");
        model.close();
        apply(at("m"), length);
        const declared = { b: { dtype: "F32", shape: [length] } };
        assert.throws(() => serialize({ b }), CHANGED);
        await assert.rejects(save(at("out"), { b }), CHANGED);
        await assert.rejects(save(at("out"), { b: b.data.subarray(1) }), CHANGED);
        await assert.rejects(save(at("out"), { b: { ...declared.b, load: () => b } }), CHANGED);
        await using writer = await createWriter(at("out"), declared);
        await assert.rejects(writer.write("b", b), CHANGED);
      }
    },
  );

  test(`a misaligned tensor takes no edits from a file that is ${change}`, async () => {
    using at = scratch();
    const header = {
      odd: { dtype: "U8", shape: [1], data_offsets: [0, 1] },
      w: { dtype: "F64", shape: [2000], data_offsets: [1, 16001] },
    };
    const file = rawFile(header, new Uint8Array(16001));
    using model = open(writeOld(at("m"), file));
    const w = model.get("w");
    assert.equal(w.bytes.length, 8 * w.data.length);
    if (change === "cut short") apply(at("m"));
    else rewrite(at("m"), file.fill(1, file.length - 16001));
    await assert.rejects(async () => await model.read({ names: ["w"] }), CHANGED);
    assert(w.data.every((value) => value === 0));
  });
}

test("a file that is replaced by a rename or deleted has not changed, and edits still count", async () => {
  using at = scratch();
  for (const length of [4, 300_000]) {
    using model = open(writeOld(at("m"), serialize(weightsOf(length, 1))));
    HANDOUTS.edited(model);
    const expected = deserialize(serialize(weightsOf(length, 1)));
    HANDOUTS.edited(expected);
    await save(at("m"), model);
    assertSameTensors(deserialize(readFileSync(at("m"))), expected);
    for (const goAway of [() => truncateSync(at("m"), 0), () => rmSync(at("m"))]) {
      goAway();
      assertSameTensors(await model.read(), expected);
      assertSameTensors(deserialize(serialize(model)), expected);
      assert.equal((await statistics(model)).get("a").max, 5);
    }
  }
});

test("a tensor that is a copy is the caller's own, whatever becomes of its file", () => {
  using at = scratch();
  using model = open(writeOld(at("m"), serialize(weightsOf(4, 1))), { mmap: false });
  const tensors = Object.fromEntries(model);
  truncateSync(at("m"), 0);
  assert.deepEqual(serialize(tensors), serialize(weightsOf(4, 1)));
});

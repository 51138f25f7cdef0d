// Models far larger than memory, and processes that are short of addresses.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { closeSync, openSync, readFileSync, truncateSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import process from "node:process";
import { test } from "node:test";
import { open, serialize } from "../../mod.ts";
import { IS_NODE, MAPPING, ON_LINUX, ROOT, scratch, sparseFile, succeed } from "../support.ts";

const ON_V8 = { skip: MAPPING.skip || "Bun" in globalThis };

test("large files are mapped in few buffers, since each costs V8 a full collection", ON_V8, async () => {
  using at = scratch();
  const sizes = Object.fromEntries(Array.from({ length: 60 }, (_, i) => [`t${i}`, 1e9]));
  sparseFile(at("whole"), sizes);
  using whole = open(at("whole"));
  assert.equal(new Set(Array.from(whole, ([, { bytes }]) => bytes.buffer)).size, 4);

  const marks = Array.from({ length: 7 }, (_, i) => `mark ${i}`);
  const shards = marks.map((mark, i) => {
    const dataOffset = sparseFile(at(`shard${i}`), { a: 2.5e9, b: 2.5e9, mark: mark.length });
    const fd = openSync(at(`shard${i}`), "r+");
    writeSync(fd, new TextEncoder().encode(mark), 0, mark.length, dataOffset + 5e9);
    closeSync(fd);
    return open(at(`shard${i}`));
  });
  const views = shards.map((shard) => shard.get("mark").bytes);
  assert(new Set(views.map(({ buffer }) => buffer)).size <= 4);
  for (const [i, view] of views.entries()) {
    // The runtime's own code must cope with offsets past 4 GiB.
    writeFileSync(at("out"), view);
    const texts = [readFileSync(at("out"), "utf8"), new TextDecoder().decode(view), await new Blob([view]).text()];
    assert.deepEqual(texts, Array(3).fill(marks[i]));
    assert.deepEqual(createHash("sha256").update(view).digest(), createHash("sha256").update(marks[i]).digest());
  }

  // Each part of a buffer is checked against its own file.
  truncateSync(at("shard4"), 0);
  for (const [i, shard] of shards.entries()) {
    const serializeMark = () => serialize(shard.select({ names: ["mark"] }));
    if (i === 4) assert.throws(serializeMark, { code: "file-changed" });
    else assert.equal(new TextDecoder().decode(serializeMark().subarray(-6)), marks[i]);
    shard.close();
  }
});

test("under ulimit -v, a job starts only the workers that have room", { skip: !IS_NODE || ON_LINUX.skip }, () => {
  using at = scratch();
  sparseFile(at("m"), { a: 2e7 });
  const urlOf = (path) => JSON.stringify(join(ROOT, path));
  writeFileSync(
    at("job.mjs"),
    `import { open } from ${urlOf("mod.ts")};
    import { statistics } from ${urlOf("src/ops/mod.ts")};
    import { pool } from ${urlOf("src/engine/pool.ts")};
    import { TUNING } from ${urlOf("src/engine/tuning.ts")};
    Object.assign(TUNING, { cores: 32, threadBytes: 1 });
    pool.enter(2 ** 30);
    const workers = pool.size - 1;
    await pool.ready();
    const { zeros } = (await statistics(open(${JSON.stringify(at("m"))}))).get("a");
    pool.leave();
    console.log(JSON.stringify({ zeros, workers, failed: pool.counts.failedOnWorkers }));`,
  );
  for (const [gib, least, most] of [[19, 0, 0], [50, 1, 3]]) {
    const command = `ulimit -v ${gib * 2 ** 20}; exec "$0" "$1"`;
    const { zeros, workers, failed } = JSON.parse(succeed(["sh", "-c", command, process.execPath, at("job.mjs")]));
    assert.deepEqual([zeros, failed], [2e7, 0]);
    assert(least <= workers && workers <= most, `${workers} workers in ${gib} GiB`);
  }
});

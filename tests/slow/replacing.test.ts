import assert from "node:assert/strict";
import { cpSync, readdirSync, readFileSync, rmSync } from "node:fs";
import { test } from "node:test";
import { open, save } from "../../mod.ts";
import { assertSameTensors, filled, ON_LINUX, run, scratch, script, succeed } from "../support.ts";

const WITH_CC = { skip: ON_LINUX.skip || run(["sh", "-c", "command -v cc"]).status !== 0 };

const contentsOf = (folder) =>
  readdirSync(folder).filter((name) => !name.startsWith(".")).sort().flatMap((
    name,
  ) => [name, readFileSync(`${folder}/${name}`, "latin1")]);

test(
  "killed or failing at any step of replacing a set, one model opens whole, and the next save clears up",
  WITH_CC,
  async () => {
    using at = scratch();
    succeed(["cc", "-shared", "-fPIC", "-o", at("trip.so"), new URL("../trip.c", import.meta.url).pathname]);
    for (const [oldSize, newSize] of [[8, 8], [8, 16], [99, 8], [8, 99]]) {
      await save(at("old"), filled(1), { maxShardSize: oldSize });
      await save(at("new"), filled(2));
      const command = script(at, `await save("set", open("new"), { maxShardSize: ${newSize} });`);
      for (const how of ["kill", "fail"]) {
        const outcomes = new Set();
        let stderr = "tripped";
        for (let step = 1; stderr.includes("tripped"); step++) {
          rmSync(at("set"), { recursive: true, force: true });
          cpSync(at("old"), at("set"), { recursive: true });
          ({ stderr } = run([
            "env",
            `LD_PRELOAD=${at("trip.so")}`,
            `TRIP_STEP=${step}`,
            `TRIP_HOW=${how}`,
            ...command,
          ]));
          using model = open(at("set"));
          const [value] = model.get("t0").data;
          assertSameTensors(model, filled(value));
          outcomes.add(value);
          if (how === "fail" && value === 1) assert.deepEqual(contentsOf(at("set")), contentsOf(at("old")), `${step}`);
          if (how === "fail") assert.doesNotMatch(contentsOf(at("set")).join(), /"\.tensorfile-/, `step ${step}`);
          await save(at("set"), filled(3, 4), { maxShardSize: 8 });
          assert.equal(readdirSync(at("set")).length, 5, `left after step ${step}: ${readdirSync(at("set"))}`);
        }
        assert.deepEqual([...outcomes].sort(), [1, 2]);
      }
    }
  },
);

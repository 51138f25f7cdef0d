import { Buffer } from "node:buffer";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setImmediate } from "node:timers/promises";
import { deserialize, TensorfileError } from "../../mod.ts";
import { compareUtf8 } from "../../src/format/text.ts";
import { peer } from "../../tools/peers.ts";
import { ROOT, scratch, succeed } from "../support.ts";
import { randomFrom } from "./mutate.ts";
import { headerCase, TARGETS } from "./targets.ts";

const BATCH = 20_000;

/** Runs the cases from `first` on. Gives how many ended in each way, and those that threw something else. */
export async function fuzz(name, { first = 0, cases }) {
  using at = scratch();
  const outcomes = {};
  const failures = [];
  for (let number = first; number < first + cases; number++) {
    // Let the event loop turn, since a runtime frees some resources only then.
    if (number % 200 === 0) await setImmediate();
    let outcome = "accepted";
    try {
      TARGETS[name](randomFrom(number), at("case"));
    } catch (error) {
      outcome = error instanceof TensorfileError && !/\p{Cc}/u.test(error.message) ? error.code : "FAILED";
      if (outcome === "FAILED" && failures.length < 10) failures.push(`case ${number}: ${error.stack}`);
    }
    outcomes[outcome] = (outcomes[outcome] ?? 0) + 1;
  }
  return { outcomes, failures };
}

function ourVerdict(file) {
  try {
    const sorted = (pairs) => pairs.sort(([a], [b]) => compareUtf8(a, b));
    const model = deserialize(file);
    return JSON.stringify(
      sorted(
        [...model].map(([name, { dtype, shape, bytes }]) => [name, dtype, shape, Buffer.from(bytes).toString("hex")]),
      ),
    );
  } catch (error) {
    return error;
  }
}

/** The ways in which docs/safety.md says that we are stricter, by our error. */
const RULES = {
  "a repeated key": ({ code }) => code === "duplicate-name",
  "a number of 2^53 or more": ({ message }) => /whole numbers.* has "\d{16}/.test(message),
  "an entry that is an array": ({ message }) => /must be an object, but is "\[/.test(message),
  "a dtype that is an object": ({ message }) => /as its "dtype" but has "\{/.test(message),
};

/** Compares our verdict on headers with the reference's. Gives the counts, and the disagreements that no rule explains. */
export function fuzzAgainstReference({ first = 0, cases }) {
  using at = scratch();
  const outcomes = {};
  const failures = [];
  for (let start = first; start < first + cases; start += BATCH) {
    const files = Array.from(
      { length: Math.min(BATCH, first + cases - start) },
      (_, i) => headerCase(randomFrom(start + i)),
    );
    writeFileSync(at("cases"), files.map((file) => `${file.toString("hex")}\n`).join(""));
    const theirs = succeed([peer("python"), join(ROOT, "tests/fuzz/reference.py"), at("cases")]).split("\n");
    for (const [i, file] of files.entries()) {
      const ours = ourVerdict(file);
      const refused = ours instanceof Error;
      const rule = refused && Object.keys(RULES).find((name) => RULES[name](ours));
      const same = refused ? theirs[i] === "null" : ours === JSON.stringify(JSON.parse(theirs[i]));
      const outcome = same ? `both ${refused ? "refuse" : "accept"}` : rule || "FAILED";
      if (outcome === "FAILED" && failures.length < 10) {
        failures.push(
          `case ${start + i}: ${JSON.stringify(file.toString("latin1").slice(8))}\nours: ${ours}\ntheirs: ${theirs[i]}`,
        );
      }
      outcomes[outcome] = (outcomes[outcome] ?? 0) + 1;
    }
  }
  return { outcomes, failures };
}

// Builds a pickle that would create a marker file if Python loaded it. `audit` names the call, and `convert` recovers
// the weights without making it.
//
//   deno run -A examples/harmless_pickle.ts FOLDER
import { Buffer } from "node:buffer";
import { existsSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import process from "node:process";
import { open } from "../mod.ts";
import { convert } from "../src/convert.ts";
import { audit } from "../src/ops/mod.ts";

const folder = resolve(process.argv[2]);
const [marker, checkpoint, output] = ["marker", "model.pkl", "model.safetensors"].map((name) => join(folder, name));

// Opcodes, with one character per byte.
const text = (value: string): string =>
  `V${value.replace(/[^ -[\]-~]/g, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`)}\n`;
const call = (module: string, name: string, ...args: string[]): string => `c${module}\n${name}\n(${args.join("")}tR`;
const data = Buffer.from(new Float32Array([1, 2, 3]).buffer).toString("latin1");

const weight = call(
  "numpy._core.numeric",
  "_frombuffer",
  `C\x0c${data}`,
  call("numpy", "dtype", text("f4")),
  "(K\x03t",
  text("C"),
);
const payload = call("builtins", "open", text(marker), text("w"));
writeFileSync(checkpoint, `\x80\x03(${text("weight")}${weight}${text("extra")}${payload}d.`, "latin1");

const [{ need, globals }] = (await audit(checkpoint)).loading;
console.log(`audit: ${need}, naming ${globals!.join(", ")}`);

await convert(checkpoint, output);
using model = open(output);
console.log(`convert: weight = ${model.get("weight").data.join(" ")}`);
console.log(`marker created: ${existsSync(marker)}`);

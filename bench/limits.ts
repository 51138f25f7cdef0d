// Each stated limit, from just below and from beyond, with two minutes of processor time and 8 GB of memory, which
// counts what the engines reserve and never touch.
import { Buffer } from "node:buffer";
import { existsSync, mkdirSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as make from "../tests/checkpoints.ts";
import { entry, rawFile } from "../tests/support.ts";
import { type Benchmark, commandLine } from "./contenders.ts";
import { FOLDER, OUTPUT } from "./inputs.ts";

const CAP = ["prlimit", "--data=8000000000", "--cpu=120"];
const EMPTY = JSON.stringify(entry("U8", [0], 0, 0));
const joined = (length: number, itemOf: (i: number) => string, between = ","): string =>
  Array.from({ length }, (_, i) => itemOf(i)).join(between);
const latin1 = (text: string): Uint8Array => Buffer.from(text, "latin1");
/** Nested lists, each of which holds the previous one twice, so that walking them takes exponential time. */
const doubling = (times: number): string => `${make.tensor()}q\0` + "0(h\0h\0lq\0".repeat(times);

/** The command, the exit status, and the file. */
const CASES: Readonly<Record<string, readonly [string, number, () => Uint8Array | number]>> = {
  "header: 100 MB of tensors": ["validate", 0, () => rawFile(`{${joined(1_680_000, (i) => `"${i}":${EMPTY}`)}}`)],
  "header: 100 MB of tensors, listed": [
    "inspect",
    0,
    () => rawFile(`{${joined(1_680_000, (i) => `"${i}":${EMPTY}`)}}`),
  ],
  "header: 100 MB of metadata keys": [
    "validate",
    0,
    () => rawFile(`{"__metadata__":{${joined(7_500_000, (i) => `"${i}":""`)}}}`),
  ],
  "header: one name of 100 MB": ["inspect", 0, () => rawFile(`{"${"0.".repeat(49e6)}":${EMPTY}}`)],
  "header: 49 million axes": [
    "inspect",
    0,
    () => rawFile(`{"w":{"dtype":"U8","data_offsets":[0,1],"shape":[${"1,".repeat(49e6)}1]}}`, 1),
  ],
  "header: deep nesting": ["validate", 1, () => rawFile(`{"w":{"x":${"[".repeat(99e6)}`)],
  "header: over 100 MB": ["validate", 1, () => rawFile(" ".repeat(100_000_001))],
  "index: 400 MB": [
    "validate",
    1,
    () =>
      latin1(
        `{"weight_map":{${
          joined(4_700_000, (i) => `"model.layers.${i}.mlp.down_proj.weight":"model-00001-of-00002.safetensors"`)
        }}}`,
      ),
  ],
  "index: over 400 MB": ["validate", 1, () => 400_000_001],
  "pickle: 20 million opcodes": [
    "convert",
    0,
    () => make.checkpoint(`(${"}".repeat(3_900_000)}${"N0".repeat(8e6)}${make.tensor()}l`),
  ],
  "pickle: over 20 million opcodes": ["convert", 1, () => make.checkpoint("]".repeat(20_000_001))],
  "pickle: over 512 levels": ["convert", 1, () => make.checkpoint(make.tensor() + "\x85".repeat(1e6))],
  "pickle: a million paths": ["convert", 0, () => make.checkpoint(doubling(19))],
  "pickle: over 4 million paths": ["convert", 1, () => make.checkpoint(doubling(60))],
  "pickle: over 64 axes": ["convert", 1, () => make.checkpoint(make.tensor(Array(65).fill(1), Array(65).fill(1)))],
  "pickle: a view of 1 GiB": ["convert", 0, () => make.checkpoint(make.tensor([2 ** 28], [0]))],
  "pickle: a view of 1 TiB": ["convert", 1, () => make.checkpoint(make.tensor([2 ** 38], [0]))],
  "pickle: a line of over 256 MiB": ["convert", 1, () => latin1(`(dV${"a".repeat(2 ** 28 + 9)}\n.`)],
  "zip: a member that inflates to 500 MB": [
    "convert",
    0,
    () => make.zip({ "w.npy": make.npy("|u1", [5e8], "\0".repeat(5e8)) }, { deflate: true }),
  ],
  "zip: a member that claims 4 GB": [
    "convert",
    1,
    () => make.zip({ "w.npy": make.npy("|u1", [4e9], "") }, { deflate: true, claims: { "w.npy": 4e9 } }),
  ],
};

export function limitBenchmarks(): Benchmark[] {
  return Object.entries(CASES).map(([title, [command, status, contentOf]]) => ({
    title: `${title}, exit ${status}`,
    targets: [],
    runs: 1,
    contest() {
      const path = join(
        FOLDER,
        "limits",
        `${title.replace(/\W+/g, "-")}.${title.startsWith("index") ? "json" : "bin"}`,
      );
      mkdirSync(join(FOLDER, "limits"), { recursive: true });
      if (!existsSync(path)) {
        const content = contentOf();
        writeFileSync(path, typeof content === "number" ? "" : content);
        if (typeof content === "number") truncateSync(path, content);
      }
      const ours = commandLine([
        command,
        path,
        ...command === "convert" ? ["-o", OUTPUT] : [],
        ...status === 1 ? ["--json"] : [],
      ], [path]);
      return {
        contenders: ours.map((one) => ({ ...one, command: [...CAP, ...one.command], status })),
        digestOutput: () => undefined,
      };
    },
  }));
}

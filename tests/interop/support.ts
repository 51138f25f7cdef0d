import { createHash } from "node:crypto";
import { join } from "node:path";
import process from "node:process";
import { peer } from "../../tools/peers.ts";
import { ROOT, succeed } from "../support.ts";

export const MINI = "sentence-transformers/all-MiniLM-L6-v2";

/** Calls a function of one of the Python files here, and gives its result. */
export const pythonIn = (file) => (...args) =>
  JSON.parse(succeed([peer("python"), join(ROOT, "tests/interop", file), ...args]));

/** Runs the C compiler with NVIDIA's headers at hand. */
export function compile(...args) {
  succeed(["cc", "-Wall", "-Werror", "-I", peer("../targets/x86_64-linux/include"), ...args]);
}

/** Builds the stand-in for the CUDA driver in `folder`, and gives the environment in which it is found. */
export function buildStandIn(folder) {
  compile("-O1", "-shared", "-fPIC", join(ROOT, "tests/cuda/stand_in.c"), "-o", join(folder, "libcuda.so.1"));
  return { ...process.env, LD_LIBRARY_PATH: folder };
}

export function digestsOf(tensors) {
  return Object.fromEntries(
    Array.from(
      tensors,
      ([name, { dtype, shape, bytes }]) => [name, [dtype, shape, createHash("sha256").update(bytes).digest("hex")]],
    ),
  );
}

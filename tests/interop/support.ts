import { createHash } from "node:crypto";
import { join } from "node:path";
import { peer } from "../../tools/peers.ts";
import { ROOT, succeed } from "../support.ts";

export const MINI = "sentence-transformers/all-MiniLM-L6-v2";

/** Calls a function of one of the Python files here, and gives its result. */
export const pythonIn = (file) => (...args) =>
  JSON.parse(succeed([peer("python"), join(ROOT, "tests/interop", file), ...args]));

export function digestsOf(tensors) {
  return Object.fromEntries(
    Array.from(
      tensors,
      ([name, { dtype, shape, bytes }]) => [name, [dtype, shape, createHash("sha256").update(bytes).digest("hex")]],
    ),
  );
}

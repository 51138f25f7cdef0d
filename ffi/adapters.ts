// Each runtime's way to call C. A page has none, so the `browser` field of package.json has bundlers take no_adapters.ts.
import { bunRuntime } from "./bun.ts";
import { denoRuntime } from "./deno.ts";
import { nodeRuntime } from "./node.ts";
import { HOST, type Runtime } from "./runtime.ts";

/** The adapter for the runtime that this is, if it can call C. */
export function adapterFor(libcPath: string): Runtime | undefined {
  return { deno: denoRuntime, bun: bunRuntime, other: nodeRuntime }[HOST](libcPath);
}

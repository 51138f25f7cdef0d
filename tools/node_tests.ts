// node_tests.ts FOLDER_OR_FILE...: runs tests on each supported version of Node.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import process from "node:process";
import { CACHE } from "./installed.ts";
import { nodes } from "./peers.ts";

const patterns = process.argv.slice(2).map((path) => path.endsWith(".ts") ? path : `${path}/*.test.ts`);
// Without the cache, every command that a test runs would strip the source of its types again.
const env = { ...process.env, NODE_COMPILE_CACHE: join(CACHE, "node-compile-cache") };

for (const [version, node] of Object.entries(nodes())) {
  console.log(`Node ${version}`);
  const args = ["--test", "--test-concurrency=2", "--test-reporter=dot", ...patterns];
  if (spawnSync(node, args, { env, stdio: "inherit" }).status !== 0) process.exitCode = 1;
}

// Builds the modules that are committed because JSR has no build step. With --check, fails if one is stale.
import { execFileSync } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import process from "node:process";

function run(tool: string, args: string): string {
  return execFileSync(join("node_modules/.bin", tool), args.split(" "), { encoding: "utf8" });
}

function emit(path: string, source: string, name: string, value: string): void {
  const text = `// deno-fmt-ignore-file\n// Made from ${source} by \`deno task generate\`. Do not edit.\n` +
    `export const ${name}: string = ${JSON.stringify(value)};\n`;
  if (!process.argv.includes("--check")) writeFileSync(path, text);
  else if (!existsSync(path) || readFileSync(path, "utf8") !== text) {
    console.error(`${path} is stale: run \`deno task generate\`.`);
    process.exitCode = 1;
  }
}

/** The module that is built from `source`, in hex. */
function compile(source: string): string {
  const folder = mkdtempSync(join(tmpdir(), "tensorfile-"));
  const wasm = join(folder, "kernels.wasm");
  run(
    "asc",
    `${source} -o ${wasm} -O3 --enable simd --runtime stub --noAssert --use abort= --importMemory --disableWarning 112`,
  );
  // Bun does not inline the small helpers by itself.
  run(
    "wasm-opt",
    `${wasm} -o ${wasm} -O3 --flexible-inline-max-function-size 100 --enable-simd --enable-nontrapping-float-to-int --enable-sign-ext --enable-mutable-globals`,
  );
  const text = readFileSync(wasm, "hex");
  rmSync(folder, { recursive: true });
  return text;
}

const kernels = compile("kernels/mod.ts");
emit("src/generated/kernels.ts", "kernels/", "KERNELS", kernels);
emit("src/generated/header_kernel.ts", "kernels/header.ts", "HEADER_KERNEL", compile("kernels/header.ts"));
emit("src/generated/encoder_kernels.ts", "kernels/encoders/", "ENCODER_KERNELS", compile("kernels/encoders/mod.ts"));
emit("src/generated/sum_kernels.ts", "kernels/combine.ts", "SUM_KERNELS", compile("kernels/combine.ts"));

// A worker is sent the compiled kernels, so it need not carry their bytes. Built for a browser, it would lack FFI.
const worker = run("bun", "build src/engine/worker.ts --minify --target node").replace(kernels, "");
emit("src/generated/worker.ts", "src/engine/worker.ts", "WORKER_SOURCE", worker);

// Loads a matrix to the GPU, and runs a kernel on it as any other CUDA library would: through a binding of its own.
//
//   deno run -A examples/gpu_kernel.ts gpt2 wte.weight
import { readFileSync } from "node:fs";
import { open } from "../mod.ts";
import { loadToDevice } from "../src/cuda/mod.ts";

const U32 = "u32";
const OUT = "buffer";
const HANDLE = "u64";
const THREADS = 128;
const { symbols: cuda } = Deno.dlopen("libcuda.so.1", {
  cuDeviceGet: { parameters: [OUT, "i32"], result: "i32" },
  cuDevicePrimaryCtxRetain: { parameters: [OUT, "i32"], result: "i32" },
  cuDevicePrimaryCtxRelease_v2: { parameters: ["i32"], result: "i32" },
  cuCtxPushCurrent_v2: { parameters: [HANDLE], result: "i32" },
  cuCtxPopCurrent_v2: { parameters: [OUT], result: "i32" },
  cuModuleLoadData: { parameters: [OUT, "buffer"], result: "i32" },
  cuModuleGetFunction: { parameters: [OUT, HANDLE, "buffer"], result: "i32" },
  cuModuleUnload: { parameters: [HANDLE], result: "i32" },
  cuMemAlloc_v2: { parameters: [OUT, "usize"], result: "i32" },
  cuMemFree_v2: { parameters: [HANDLE], result: "i32" },
  cuMemcpyDtoH_v2: { parameters: [OUT, HANDLE, "usize"], result: "i32" },
  cuLaunchKernel: { parameters: [HANDLE, U32, U32, U32, U32, U32, U32, U32, HANDLE, "buffer", HANDLE], result: "i32" },
});

/** Makes a call, and returns what it has put in `out`. */
function call(run: (out: BigUint64Array<ArrayBuffer>) => number): bigint {
  const out = new BigUint64Array(1);
  const status = run(out);
  if (status !== 0) throw new Error(`CUDA error ${status} in ${run}`);
  return out[0];
}

const cString = (text: string): Uint8Array<ArrayBuffer> => new TextEncoder().encode(`${text}\0`);
const [path, name] = Deno.args;

using model = open(path);
using weights = await loadToDevice(model.select({ names: [name], dtype: "F32" }));
const { pointer, dtype, shape: [rows, columns, third] } = weights.get(name)!;
if (dtype !== "F32" || !rows || !columns || third !== undefined) throw new Error(`${name} is not a matrix of floats.`);

const device = Number(call((out) => cuda.cuDeviceGet(out, weights.device)));
const context = call((out) => cuda.cuDevicePrimaryCtxRetain(out, device));
call(() => cuda.cuCtxPushCurrent_v2(context));
const ptx = cString(readFileSync(new URL("row_sums.ptx", import.meta.url), "utf8"));
const module = call((out) => cuda.cuModuleLoadData(out, ptx));
const kernel = call((out) => cuda.cuModuleGetFunction(out, module, cString("row_sums")));
const sums = new Float32Array(rows);
const deviceSums = call((out) => cuda.cuMemAlloc_v2(out, BigInt(sums.byteLength)));

// The driver takes the address of each parameter.
const values = new BigUint64Array([pointer, deviceSums, BigInt(rows), BigInt(columns)]);
const first = Deno.UnsafePointer.value(Deno.UnsafePointer.of(values));
const addresses = values.map((_, i) => first + BigInt(8 * i));
call(() => cuda.cuLaunchKernel(kernel, Math.ceil(rows / THREADS), 1, 1, THREADS, 1, 1, 0, 0n, addresses, 0n));
call(() => cuda.cuMemcpyDtoH_v2(sums, deviceSums, BigInt(sums.byteLength)));
console.log(`The first rows of ${name} add up to ${sums.subarray(0, 4).join(", ")}`);

call(() => cuda.cuMemFree_v2(values[1]));
call(() => cuda.cuModuleUnload(module));
call((out) => cuda.cuCtxPopCurrent_v2(out));
call(() => cuda.cuDevicePrimaryCtxRelease_v2(device));

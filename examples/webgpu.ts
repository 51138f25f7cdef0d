// Uploads a matrix to WebGPU straight from the mapping, and sums its rows in a shader. BF16 is widened there.
//
//   deno run -A --unstable-webgpu examples/webgpu.ts model.safetensors NAME
import { open } from "../mod.ts";

const [path, name] = Deno.args;
const THREADS = 64;
using model = open(path);
const { dtype, shape: [rows, columns, third], bytes } = model.get(name);
const ELEMENT: Record<string, string | undefined> = {
  F32: "bitcast<f32>(words[i])",
  F16: "unpack2x16float(words[i / 2])[i % 2]",
  BF16: "bitcast<f32>((words[i / 2] >> (i % 2 * 16)) << 16)",
};
if (!ELEMENT[dtype] || !rows || !columns || third !== undefined) {
  throw new Error(`${name} is not a matrix of F32, F16 or BF16.`);
}

const adapter = await navigator.gpu.requestAdapter();
if (!adapter) throw new Error("There is no WebGPU adapter.");
const { maxBufferSize, maxStorageBufferBindingSize } = adapter.limits;
const device = await adapter.requestDevice({ requiredLimits: { maxBufferSize, maxStorageBufferBindingSize } });
if (bytes.length > maxStorageBufferBindingSize) throw new Error(`${name} is too large for one buffer. Slice it.`);

const { STORAGE, COPY_SRC, COPY_DST, MAP_READ } = GPUBufferUsage;
const words = device.createBuffer({ size: Math.ceil(bytes.length / 4) * 4, usage: STORAGE, mappedAtCreation: true });
new Uint8Array(words.getMappedRange()).set(bytes);
words.unmap();
const sums = device.createBuffer({ size: 4 * rows, usage: STORAGE | COPY_SRC });
const result = device.createBuffer({ size: 4 * rows, usage: MAP_READ | COPY_DST });

const code = `
  @group(0) @binding(0) var<storage, read> words: array<u32>;
  @group(0) @binding(1) var<storage, read_write> sums: array<f32>;
  @compute @workgroup_size(${THREADS}) fn main(@builtin(global_invocation_id) id: vec3u) {
    if (id.x >= ${rows}) { return; }
    var sum = 0.0;
    for (var i = id.x * ${columns}; i < (id.x + 1) * ${columns}; i++) { sum += ${ELEMENT[dtype]}; }
    sums[id.x] = sum;
  }`;
const pipeline = device.createComputePipeline({
  layout: "auto",
  compute: { module: device.createShaderModule({ code }) },
});
const entries = [words, sums].map((buffer, binding) => ({ binding, resource: { buffer } }));
const encoder = device.createCommandEncoder();
const pass = encoder.beginComputePass();
pass.setPipeline(pipeline);
pass.setBindGroup(0, device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }));
pass.dispatchWorkgroups(Math.ceil(rows / THREADS));
pass.end();
encoder.copyBufferToBuffer(sums, 0, result, 0, result.size);
device.queue.submit([encoder.finish()]);

await result.mapAsync(GPUMapMode.READ);
console.log(
  `The first rows of ${name} add up to ${new Float32Array(result.getMappedRange()).subarray(0, 4).join(", ")}`,
);
device.destroy();

// Compiled against an installed package, and never run.
import { bind, createWriter, type DataOf, type Dtype, open, save, serialize, Tensor } from "@tensorfile/tensorfile";
import type { Key } from "@tensorfile/tensorfile/integrity";
import { openRemote } from "@tensorfile/tensorfile/remote";

type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends (<T>() => T extends B ? 1 : 2) ? true : false;
function is<A>() {
  return function <B>(_: B, ..._wrong: Same<A, B> extends true ? [] : [never]) {};
}

using model = open("gpt2");
const any = model.get("w");
const wide = model.get("w", "F32");
const half = any.to("BF16");

for (const view of [any.bytes, any.data, wide.data, any.to("F16").data, serialize(model)]) {
  new Response(view);
  new Blob([view]);
  await crypto.subtle.digest("SHA-256", view);
}

if (any.dtype === "F32") is<Float32Array<ArrayBuffer>>()(any.slice(0).data);
if (any.dtype === "I64" || any.dtype === "U64") is<bigint>()(any.data[0]);
if (any.dtype === "F16") is<number>()(any.data[0]);
// @ts-expect-error: it may be any dtype
any.data satisfies Float32Array;
for (const value of [any, "text"]) is<number>()(value instanceof Tensor ? value.byteLength : value.length);
is<Tensor<"F32">>()(new Tensor("F32", [1], new Float32Array(1)));
new Tensor(any.dtype, any.shape, any.bytes) satisfies Tensor;
function dataOf<D extends Dtype>(tensor: Tensor<D>): DataOf<D> {
  return tensor.data;
}
is<Float32Array<ArrayBuffer>>()(dataOf(wide));

is<Dtype>()(any.take([0]).dtype);
is<"BF16">()(half.take([0]).dtype);
is<"F16">()(any.take([0], { dtype: "F16" }).dtype);
is<"F32">()(half.take([0], { out: wide }).dtype);
is<"F32">()(half.take([0], { out: new Float32Array(1) }).dtype);
is<Float32Array<ArrayBuffer>>()(any.take([0], { out: new Float32Array(1) }).data);
is<"I64">()(wide.take([0], { out: new BigInt64Array(1) }).dtype);
is<"F32">()(wide.take([0], { out: new Uint8Array(4) }).dtype);
is<"BF16">()(half.take([0], { out: new Uint16Array(1) }).dtype);
is<"U16">()(wide.take([0], { out: new Uint16Array(1) }).dtype);
// @ts-expect-error: rows are numbers
any.take(["1"]);

is<Float32Array<ArrayBuffer>>()((await model.read({ dtype: () => "F32" })).get("w")!.data);
const byName = await model.read({ dtype: { w: "F16", ids: "I32" } });
is<"I32">()(byName.get("ids")!.dtype);
is<Dtype>()(byName.get("other")!.dtype);
is<Dtype>()((await model.read({ dtype: "F32" })).get("ids")!.dtype);
is<Dtype>()((await model.read({ dtype: () => "F32", keep: () => true })).get("w")!.dtype);
is<Dtype>()((await model.read({ dtype: (name) => name === "w" ? "F32" : null })).get("w")!.dtype);
is<Dtype>()((await model.read({ dtype: { w: "F32" }, rename: { v: "w", w: "v" } })).get("w")!.dtype);
is<Dtype>()((await model.read({ dtype: {} as Record<string, "F32"> })).get("w")!.dtype);
// @ts-expect-error: no such option
await model.read({ dtypes: "F32" });

const bound = bind(byName, {
  h: { $repeat: "n", $each: { w: { dtype: ["F32", "I64"], shape: [2], $optional: true } } },
});
const [{ w }] = bound.weights.h;
if (w?.dtype === "F32") is<Float32Array<ArrayBuffer>>()(w.data);
await save("out/m.safetensors", bound);
await save("out/m.safetensors", bound.weights);
await save("out/m.safetensors", byName);
await save("out/m.safetensors", [["w", wide]]);
await save("out/m.safetensors", { a: new Float32Array(1), b: [{ c: { dtype: "F32", shape: [1], data: wide.data } }] });
interface Layer {
  weight: Tensor<"F32">;
  bias?: Float32Array;
}
declare const layers: Layer[];
await save("out/m.safetensors", { layers });
await save("out/m.safetensors", layers[0]);
// @ts-expect-error: an await is missing
await save("out/m.safetensors", model.read());
await save("out/m.safetensors", { lazy: { dtype: "F32", shape: [1], load: () => wide } });
// @ts-expect-error: numbers have no dtype
await save("out/m.safetensors", { a: [1, 2] });
// @ts-expect-error: no such dtype
await save("out/m.safetensors", { a: { dtype: "float32", shape: [1], data: wide.data } });
await using writer = createWriter("rows.safetensors", { rows: { dtype: "F32", shape: [null, 2] } });
await writer.close();

using remote = await openRemote("hf://openai-community/gpt2");
for await (const [, tensor] of remote.select({ dtype: "F16" })) is<Dtype>()(tensor.dtype);
for (const [, tensor] of model.select()) if (tensor.dtype === "I8") is<Int8Array<ArrayBuffer>>()(tensor.data);
is<string[]>()([...remote.keys()]);

// @ts-expect-error: a key is not just anything
1 satisfies Key;

// Which of a caller's typed arrays stands for which dtype.
import { type DataOf, type Dtype, DTYPES, FACTS, tagOf } from "../format/dtype.ts";
import { mustBe } from "../format/options.ts";

/** The dtype whose values a typed array shows. */
export type DtypeOfArray<A> = {
  [D in Exclude<Dtype, "BOOL" | "C64">]: A extends { [Symbol.toStringTag]: DataOf<D>[typeof Symbol.toStringTag] } ? D
    : never;
}[Exclude<Dtype, "BOOL" | "C64">];

/** The dtype that rows of `D` get in the array `Out`. */
export type TakenAs<D extends Dtype, Out> = Out extends Uint8Array | Uint8ClampedArray | DataView ? D
  : [D, Out] extends ["F16" | "BF16", Uint16Array] | ["C64", Float32Array] ? D
  : [DtypeOfArray<Out>] extends [never] ? Dtype
  : DtypeOfArray<Out> | (Out extends Uint16Array ? D & ("F16" | "BF16") : never);

const DTYPE_BY_ARRAY = new Map<unknown, Dtype>([
  ...DTYPES.filter((dtype) => dtype !== "BOOL" && dtype !== "C64" && FACTS[dtype].array)
    .map((dtype) => [FACTS[dtype].array, dtype] as const),
  ["Uint8ClampedArray", "U8"],
]);

/** The dtype of the typed array with that `tag`. */
export function dtypeOfArray(tag: string | undefined): Dtype | undefined {
  return DTYPE_BY_ARRAY.get(tag);
}

/** Whether a view with that `tag` can stand for elements of `dtype`: as its typed array, as raw bytes, or as the bits of F16 or BF16. */
function canHold(tag: string, dtype: Dtype): boolean {
  const { array, kind, bits } = FACTS[dtype];
  return tag === array || tag === "Uint8Array" || tag === "Uint8ClampedArray" ||
    tag === "DataView" ||
    (tag === "Uint16Array" && kind === "float" && bits === 16);
}

/** A byte view of a caller's data. Refuses an array whose values would be misread as `dtype`. */
export function rawBytes(dtype: Dtype, data: ArrayBufferView | ArrayBufferLike, tag = tagOf(data)): Uint8Array {
  if (data?.constructor === Uint8Array) return data as Uint8Array;
  if (tag === "ArrayBuffer" || tag === "SharedArrayBuffer") {
    return new Uint8Array(data as ArrayBuffer, 0, data.byteLength);
  }
  if (ArrayBuffer.isView(data) && canHold(tag!, dtype)) {
    return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  }
  const { array } = FACTS[dtype];
  const own = dtypeOfArray(tag);
  let advice = "";
  if (own) advice = `To cast, use new Tensor("${own}", shape, data).to("${dtype}").`;
  else if (Array.isArray(data)) advice = `Use ${array ?? "Float32Array"}.from(values).`;
  throw mustBe(
    `${dtype} data`,
    array && array !== "Uint8Array" ? `its ${array} or raw bytes` : "raw bytes",
    data,
    advice,
  );
}

/** The dtype that rows of `source` get in an array with that `tag`, if there is an array. */
export function dtypeIn(tag: string | undefined, source: Dtype): Dtype {
  return tag === undefined || canHold(tag, source) ? source : dtypeOfArray(tag) ?? source;
}

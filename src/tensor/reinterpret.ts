import { alignmentOf, FACTS } from "../format/dtype.ts";
import { type Codec, formOf, type Reinterpret, sliceOf } from "./expression.ts";
import { workspace } from "./workspace.ts";

/** Changes how the bytes of each element are understood. It is read in whole elements. */
export const REINTERPRET: Codec<Reinterpret> = {
  slice(node, region) {
    const [input] = node.inputs;
    const last = region.at(-1)!;
    // An input element may hold several of the result's along the last axis, as PyTorch's pairs of F4 do.
    const packing = FACTS[input.dtype].bits / FACTS[node.dtype].bits;
    const stored = packing === 1
      ? region
      : region.with(-1, { ...last, start: last.start / packing, count: last.count / packing });
    return { ...node, ...formOf(node.dtype, region), inputs: [sliceOf(input, stored)] };
  },
  inputRanges: (_, range) => [range],
  loader: (node, [{ load, scratchEnd }]) => ({
    scratchEnd,
    load(address, byteOffset, byteLength) {
      load(address, byteOffset, byteLength);
      changeInPlace(node, workspace().heap.subarray(address, address + byteLength));
    },
  }),
};

function changeInPlace({ dtype, bigEndian, conjugated, negated }: Reinterpret, bytes: Uint8Array): void {
  const size = dtype === "C64" ? 4 : alignmentOf(dtype);
  if (bigEndian) reverseBytes(bytes, size);
  if (conjugated) flipSigns(bytes, 8);
  if (!negated) return;
  if (FACTS[dtype].kind === "float" || dtype === "C64") flipSigns(bytes, size);
  else negateIntegers(bytes, size);
}

function reverseBytes(bytes: Uint8Array, size: number): void {
  for (let at = 0; at < bytes.length; at += size) {
    for (let i = 0; i < size >> 1; i++) {
      const low = at + i;
      const high = at + size - 1 - i;
      const byte = bytes[low];
      bytes[low] = bytes[high];
      bytes[high] = byte;
    }
  }
}

function flipSigns(bytes: Uint8Array, step: number): void {
  for (let at = step - 1; at < bytes.length; at += step) bytes[at] ^= 0x80;
}

function negateIntegers(bytes: Uint8Array, size: number): void {
  for (let at = 0; at < bytes.length; at += size) {
    let borrow = 0;
    for (let i = at; i < at + size; i++) {
      const subtracted = bytes[i] + borrow;
      bytes[i] = -subtracted;
      borrow = Math.sign(subtracted);
    }
  }
}

// The kernels that only the jobs which quantize need. `deno task generate` compiles them into a module of their own,
// src/generated/encoder_kernels.ts, so that a program which only reads does not carry them.
//
// They serve `apply` nodes, as ../mod.ts describes.
export { encodeFloats, keepFiniteFloats, repackMxfp4 } from "./floats";
export { encodeSixBits, encodeWithMinima } from "./k_quants";
export { nvfp4Codes, nvfp4Scales } from "./nvfp4";
export { columnMaxima, groupMaxima, quantizeCodes, quantizeScales } from "./quantize";
export { encodeBytes, encodeNibbles } from "./small_blocks";

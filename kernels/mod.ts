// AssemblyScript. `deno task generate` compiles it into src/generated/kernels.ts.
//
// A conversion reads `count` elements at `from`, writes them at `to`, and returns whether a value was out of range.
// It may run on to the next multiple of 16 elements, so callers pad the input with zeros.
//
// The kernels of blocks.ts, rotate.ts and unpack.ts serve `apply` nodes. Each makes `units` at `to`, takes the
// node's numbers and then the addresses of its inputs, and returns whether it has met a value that it must refuse.
export * from "./blocks";
export * from "./decode";
export * from "./encode";
export * from "./gather";
export * from "./integers";
export * from "./measure";
export * from "./rotate";
export * from "./unpack";

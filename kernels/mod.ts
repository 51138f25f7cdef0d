// AssemblyScript. `deno task generate` compiles it into src/generated/kernels.ts.
//
// A conversion reads `count` elements at `from`, writes them at `to`, and returns whether a value was out of range.
// It may run on to the next multiple of 16 elements, so callers pad the input with zeros.
export * from "./decode";
export * from "./encode";
export * from "./gather";
export * from "./integers";
export * from "./measure";

/** Fills `target` from `byteOffset` of some sequence of bytes, or throws: there are no short reads. */
export interface Read {
  (target: Uint8Array, byteOffset: number): void;
  /** The same read into a place in `heap`, for a source that can do that without making a view each time. */
  loadInto?(heap: Uint8Array): (address: number, byteOffset: number, byteLength: number) => void;
}

/** Bytes in memory, or a way to fetch them. */
export type Input = Uint8Array | Read;

/** Fills `target` from `byteOffset` of `input`. */
export function readFrom(input: Input, target: Uint8Array, byteOffset: number): void {
  if (typeof input === "function") return input(target, byteOffset);
  if (byteOffset + target.length > input.length) throw detached();
  target.set(input.subarray(byteOffset, byteOffset + target.length));
}

/** The error for bytes that have shrunk under a tensor. */
export function detached(): TypeError {
  return new TypeError("Cannot use a tensor whose buffer was transferred or resized. Transfer a copy instead.");
}

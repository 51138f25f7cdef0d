import { byteLengthOf, type Description } from "../format/shape.ts";
import { formatShape } from "../format/text.ts";
import type { Read } from "./read.ts";
import { resolveIndex } from "./region.ts";

/** Checks `rows`, and presents those rows of a tensor as one sequence. `view` gives a range of the tensor's bytes. */
export function rowsOf(
  { dtype, shape }: Description,
  rows: ArrayLike<number | bigint>,
  view: (start: number, end: number) => Uint8Array,
): Read {
  if (typeof rows?.length !== "number") throw new TypeError("The rows must be an array of indices.");
  const rowBytes = byteLengthOf(dtype, shape.slice(1));
  if (shape.length === 0 || !Number.isInteger(rowBytes)) {
    throw new RangeError(`Cannot take rows of ${dtype} ${formatShape(shape)}: it has no rows of whole bytes.`);
  }
  const rowAt = (i: number): number => {
    const row = rows[i];
    return resolveIndex(typeof row === "bigint" ? Number(row) : row, shape[0], 0);
  };
  for (let i = 0; i < rows.length; i++) rowAt(i);

  return (target, byteOffset) => {
    for (let done = 0; done < target.length;) {
      const skip = (byteOffset + done) % rowBytes, length = Math.min(rowBytes - skip, target.length - done);
      const start = rowAt(Math.floor((byteOffset + done) / rowBytes)) * rowBytes + skip;
      target.set(view(start, start + length), done);
      done += length;
    }
  };
}

// Tensors whose number of rows is known only at the end. They go last in a file, and its header is written afterwards,
// into room that was left for it. The format lets spaces fill the rest of that room.
import { UsageRangeError } from "../format/errors.ts";
import { LENGTH_BYTES } from "../format/header_reader.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { type Declared, inFileOrder, type Layout, planLayout } from "../format/header_writer.ts";
import { byteLengthOf, type Description, roundUp } from "../format/shape.ts";
import { formatShape, quote } from "../format/text.ts";
import { Tensor } from "../tensor/tensor.ts";
import { declare } from "./inputs.ts";

/** What a writer is told of a tensor before its bytes. */
export interface TensorDeclaration extends Pick<Description, "dtype"> {
  /** Elements per axis. The first may be `null`, for as many rows as are written. */
  readonly shape: readonly (number | null)[];
}

/** The digits that a tensor's count of rows and its two offsets can gain. */
const GROWTH_BYTES = 3 * 16;

/** Checks a caller's declaration. Until it is complete, a growing tensor has no rows and an infinite size. */
export function declareGrowing(name: string, declaration: TensorDeclaration): Declared {
  const { dtype, shape } = declaration ?? {};
  if (shape?.includes?.(null, 1) || shape?.[0] === -1) {
    throw new UsageRangeError(`Tensor ${quote(name)}: for rows that are not counted yet, write [null, ...lengths].`);
  }
  if (shape?.[0] !== null) return declare(name, declaration as Description);
  const row = declare(name, { dtype, shape: shape.slice(1) as number[] });
  if (row.byteLength === 0) throw new UsageRangeError(`Tensor ${quote(name)}: empty rows cannot be counted.`);
  return { name, dtype, shape: [0, ...row.shape], byteLength: Infinity };
}

/** Whether a tensor, or a file, takes as many rows as come. */
export function isGrowing({ byteLength }: { readonly byteLength: number }): boolean {
  return byteLength === Infinity;
}

/** The size of one row. */
export function rowBytesOf({ dtype, shape }: Description): number {
  return byteLengthOf(dtype, shape.slice(1));
}

/** Lays out a file that has growing tensors, the one with the longest rows first. Throws a `Fault`. */
export function planGrowing(tensors: readonly Declared[], metadata: Metadata): Layout {
  const growing = tensors.filter(isGrowing).sort((a, b) => rowBytesOf(b) - rowBytesOf(a));
  // The fixed tensors end on a multiple of 8 with the widest dtype last, which aligns them all and the rows after them.
  const fixed = inFileOrder(tensors.filter((tensor) => !isGrowing(tensor))).reverse();
  const empty = planLayout([...fixed, ...growing.map((tensor) => ({ ...tensor, byteLength: 0 }))], metadata);
  const rowsAt = roundUp(empty.byteLength + GROWTH_BYTES * growing.length, 8);
  const header = new Uint8Array(rowsAt - (empty.byteLength - empty.header.length));
  return { header, tensors: [...fixed, ...growing], metadata, byteLength: Infinity };
}

/** `layout` with the rows that have come, and with a header that fills its room. Throws a `Fault`. */
export function settleGrowing(layout: Layout, filledBytesOf: (name: string) => number): Layout {
  const tensors = layout.tensors.map((tensor) => {
    if (!isGrowing(tensor)) return tensor;
    const byteLength = filledBytesOf(tensor.name);
    return { ...tensor, shape: tensor.shape.with(0, byteLength / rowBytesOf(tensor)), byteLength };
  });
  const tight = planLayout(tensors, layout.metadata);
  const header = new Uint8Array(layout.header.length).fill(0x20);
  header.set(tight.header);
  new DataView(header.buffer).setBigUint64(0, BigInt(header.length - LENGTH_BYTES), true);
  return { ...tight, header, byteLength: tight.byteLength - tight.header.length + header.length };
}

/** With no total to check at the end, rows of the wrong width must be noticed now. Only raw bytes may end inside a row. */
export function checkWholeRows(tensor: Declared, data: Tensor | ArrayBufferView): void {
  const row = tensor.shape.slice(1);
  const axes = data instanceof Tensor && data.shape.length > 1 ? data.shape : undefined;
  const isShaped = !axes || [axes, axes.slice(1)].some((shape) => String(shape) === String(row));
  if (data instanceof Uint8Array || (isShaped && data.byteLength % rowBytesOf(tensor) === 0)) return;
  throw new UsageRangeError(
    `The tensor ${quote(tensor.name)} takes whole rows of ${formatShape(row)} in ${rowBytesOf(tensor)} bytes, ` +
      `but got ${axes ? formatShape(axes) : `${data.byteLength} bytes`}.`,
  );
}

import type { Columns } from "./entries.ts";
import { Fault } from "./errors.ts";
import { formatShape, quote } from "./text.ts";

/** The tensors' positions in the order of their bytes, with an empty one before another that starts at the same place. */
export function dataOrder({ names, offsets }: Columns): number[] {
  return names.list.map((_, row) => row).sort((a, b) =>
    offsets[2 * a] - offsets[2 * b] || offsets[2 * a + 1] - offsets[2 * b + 1]
  );
}

/** Checks that each shape agrees with its byte range. Returns whether each range starts where the one before ends. */
export function checkSizes(columns: Columns): boolean {
  const { names, formAt, offsets } = columns;
  let inOrder = true;
  let end = 0;
  for (let row = 0; row < names.list.length; row++) {
    inOrder &&= offsets[2 * row] === end;
    end = offsets[2 * row + 1];
    if (end - offsets[2 * row] !== formAt(row).byteLength) throw wrongSpan(columns, row);
  }
  return inOrder;
}

function wrongSpan({ names, formAt, offsets }: Columns, row: number): Fault {
  const { dtype, shape, byteLength } = formAt(row);
  return new Fault(
    "invalid-layout",
    `the tensor ${quote(names.list[row])} is ${dtype} ${formatShape(shape)}, which takes ` +
      `${byteLength > Number.MAX_SAFE_INTEGER ? "more than 2^53" : byteLength} bytes, ` +
      `but its data_offsets span ${offsets[2 * row + 1] - offsets[2 * row]}. Save the file again.`,
    names.list[row],
  );
}

/** Checks that ranges in any order leave no gap and do not overlap, and returns where they end. */
function checkCover(columns: Columns): number {
  const { names: { list }, offsets } = columns;
  let end = 0;
  let previous = 0;
  for (const row of dataOrder(columns)) {
    const start = offsets[2 * row];
    if (start !== end) {
      const detail = start > end
        ? `${start - end} bytes before the tensor ${quote(list[row])} belong to no tensor`
        : `the tensors ${quote(list[previous])} and ${quote(list[row])} overlap from data byte ${start}`;
      throw new Fault("invalid-layout", `${detail}. Run \`tensorfile repair\`.`, list[row]);
    }
    end = offsets[2 * row + 1];
    previous = row;
  }
  return end;
}

/** Checks that the tensors cover a file's data exactly, and returns where they end. */
export function checkLayout(columns: Columns, dataOffset: number, fileByteLength: number): number {
  const lastEnd = columns.offsets[2 * columns.names.list.length - 1] ?? 0;
  const end = dataOffset + (checkSizes(columns) ? lastEnd : checkCover(columns));
  if (end > Number.MAX_SAFE_INTEGER) throw new Fault("invalid-layout", "its header describes more than 2^53 bytes.");
  if (end !== fileByteLength && fileByteLength !== Infinity) throw wrongSize(end, fileByteLength);
  return end;
}

/** The fault for a file that is not as long as its header says. */
export function wrongSize(expected: number, actual: number): Fault {
  const sizes = `its header describes ${expected} bytes but the file has ${actual}`;
  return expected > actual
    ? new Fault("truncated", `${sizes}, so ${expected - actual} are missing. Download it again.`)
    : new Fault("trailing-bytes", `${sizes}, which is ${actual - expected} too many. Run \`tensorfile repair\`.`);
}

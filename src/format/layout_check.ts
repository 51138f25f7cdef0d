import { Fault } from "./errors.ts";
import type { Entry } from "./header_scanner.ts";
import { byteLengthOf } from "./shape.ts";
import { formatShape, quote } from "./text.ts";

/** Orders entries as their bytes lie, with an empty tensor before the one that starts at the same place. */
export function compareRanges(left: Entry<unknown>, right: Entry<unknown>): number {
  return left.byteOffset - right.byteOffset || left.byteLength - right.byteLength;
}

/** Checks that an entry's shape agrees with its byte range. */
export function checkEntrySize({ name, dtype, shape, byteLength }: Entry<unknown>): void {
  const needed = byteLengthOf(dtype, shape);
  if (needed === byteLength) return;
  const amount = needed > Number.MAX_SAFE_INTEGER ? "more than 2^53" : needed;
  throw new Fault(
    "invalid-layout",
    `the tensor ${quote(name)} is ${dtype} ${formatShape(shape)}, which takes ${amount} bytes, ` +
      `but its data_offsets span ${byteLength}. Save the file again.`,
  );
}

/** Checks that `entries` cover a file's data exactly, with no gap and no overlap. Sorts them into that order. */
export function checkLayout(entries: Entry<unknown>[], dataOffset: number, fileByteLength: number): void {
  let sorted = true;
  for (let i = 0; i < entries.length; i++) {
    checkEntrySize(entries[i]);
    if (i > 0 && compareRanges(entries[i - 1], entries[i]) > 0) sorted = false;
  }
  if (!sorted) entries.sort(compareRanges);

  let end = dataOffset;
  for (let i = 0; i < entries.length; i++) {
    const { name, byteOffset, byteLength } = entries[i];
    if (byteOffset !== end) {
      const detail = byteOffset > end
        ? `${byteOffset - end} bytes before the tensor ${quote(name)} belong to no tensor`
        : `the tensors ${quote(entries[i - 1].name)} and ${quote(name)} overlap from data byte ${
          byteOffset - dataOffset
        }`;
      throw new Fault("invalid-layout", `${detail}. Run \`tensorfile repair\`.`);
    }
    end += byteLength;
  }

  if (end > Number.MAX_SAFE_INTEGER) throw new Fault("invalid-layout", "its header describes more than 2^53 bytes.");
  if (end === fileByteLength) return;
  const sizes = `its header describes ${end} bytes but the file has ${fileByteLength}`;
  throw end > fileByteLength
    ? new Fault("truncated", `${sizes}, so ${end - fileByteLength} are missing. Download it again.`)
    : new Fault("trailing-bytes", `${sizes}, which is ${fileByteLength - end} too many. Run \`tensorfile repair\`.`);
}

// Tensors that several ranks have each saved in full, and that must then be equal.
import { alignmentOf } from "../../format/dtype.ts";
import { quote } from "../../format/text.ts";
import type { StoredArray, UnsupportedTensor } from "../array.ts";
import { bytesOf, type Extent, partOf } from "../extent.ts";
import type { ZipMember } from "../zip/member.ts";

/** One rank's copy. */
export interface Replica {
  readonly file: string;
  readonly array: StoredArray;
}

const COMPARED_BYTES = 2 ** 20;

/** If `replicas` are not all equal, an unsupported tensor that names two files which differ. */
export function differenceAmong([first, ...rest]: readonly Replica[]): UnsupportedTensor | undefined {
  const odd = rest.find(({ array }) => !areEqual(first.array, array));
  return odd && {
    code: "unsupported-checkpoint",
    reason: `different in ${quote(first.file)} and ${quote(odd.file)}, and nothing says how those join`,
  };
}

/** Equal CRCs avoid reading the data. Different ones prove nothing, since a storage may hold more than this tensor. */
function areEqual(left: StoredArray, right: StoredArray): boolean {
  const layoutOf = ({ dtype, shape, strides }: StoredArray): string => `${dtype} ${shape} ${strides}`;
  if (left.shape.includes(0) && right.shape.includes(0)) return true;
  if (layoutOf(left) !== layoutOf(right)) return false;
  const [leftCrc, rightCrc] = [left, right].map(({ extent }) => (extent as Partial<ZipMember>).crc);
  if (leftCrc && leftCrc === rightCrc && left.offset === right.offset) return true;
  const spans = [left, right].map(spanOf);
  for (let at = 0; at < spans[0].byteLength; at += COMPARED_BYTES) {
    const [ours, theirs] = spans.map((span) =>
      bytesOf(partOf(span, at, Math.min(COMPARED_BYTES, span.byteLength - at)))
    );
    if (ours.some((byte, i) => byte !== theirs[i])) return false;
  }
  return true;
}

/** The bytes from a tensor's first element to its last. */
function spanOf({ extent, dtype, shape, strides, offset }: StoredArray): Extent {
  const elements = shape.reduce((count, length, axis) => count + (length - 1) * strides[axis], 1);
  return partOf(extent, offset * alignmentOf(dtype), elements * alignmentOf(dtype));
}

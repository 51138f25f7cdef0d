import { type Dtype, tagOf } from "../format/dtype.ts";
import { UsageRangeError } from "../format/errors.ts";
import { mustBe } from "../format/options.ts";
import { byteLengthOf, type Description } from "../format/shape.ts";
import { formatShape } from "../format/text.ts";
import { Allocator } from "./allocator.ts";
import { converted } from "./cast.ts";
import { castOf } from "./expression.ts";
import { type Load, readerOf } from "./load.ts";
import { resolveIndex } from "./region.ts";
import { checkCast } from "./routes.ts";
import { workspace } from "./workspace.ts";

/** Indices along a tensor's first axis. */
export type Rows = ArrayLike<number | bigint>;

const NO_ROWS: Rows = [];

/** Throws unless a caller's `rows` are a list. Its members are checked as they are used. */
export function checkRows(rows: Rows): void {
  if (typeof rows === "object" && typeof rows?.length === "number") return;
  const advice = tagOf(rows) === "Tensor" ? "Write take(indices.data)." : "For one row, write take([0]) or slice(0).";
  throw mustBe("The rows of take()", "an array of indices", rows, advice);
}

/** Copies rows of one tensor as one dtype. It is kept between lookups, so that they set nothing up. */
export class RowReader {
  readonly to: Dtype;
  readonly saturate: boolean;
  /** The size of a row in the result. */
  readonly rowBytes: number;
  readonly #height: number;
  readonly #fill: (target: Uint8Array) => void;
  #rows = NO_ROWS;

  /** `view` gives a range of the tensor's bytes. */
  constructor(
    { dtype, shape }: Description,
    view: (start: number, end: number) => Uint8Array,
    cast: Pick<RowReader, "to" | "saturate">,
  ) {
    checkCast(dtype, cast.to);
    const storedBytes = byteLengthOf(dtype, shape.slice(1));
    if (shape.length === 0 || !Number.isInteger(storedBytes)) {
      throw new UsageRangeError(`Cannot take rows of ${dtype} ${formatShape(shape)}: it has no rows of whole bytes.`);
    }
    this.to = cast.to;
    this.saturate = cast.saturate;
    this.rowBytes = byteLengthOf(cast.to, shape.slice(1));
    this.#height = shape[0];
    const copyRows = (target: Uint8Array, at: number, byteOffset: number, byteLength: number): void => {
      for (let done = 0; done < byteLength;) {
        const skip = (byteOffset + done) % storedBytes;
        const start = this.#rowAt(Math.floor((byteOffset + done) / storedBytes)) * storedBytes + skip;
        const length = Math.min(storedBytes - skip, byteLength - done);
        target.set(view(start, start + length), at + done);
        done += length;
      }
    };
    if (cast.to === dtype) {
      this.#fill = (target) => copyRows(target, 0, 0, target.length);
      return;
    }
    const { heap } = workspace();
    const load: Load = (address, start, byteLength) => copyRows(heap, address, start, byteLength);
    const node = castOf({ dtype, shape: [], byteLength: 0 }, cast.to, cast);
    // One cast takes only scratch memory, and fits in every heap. So its layout serves all lookups.
    const allocator = new Allocator();
    const range = { start: 0, end: Infinity };
    const read = readerOf(converted(node, { load, scratchEnd: 0 }, { range, allocator }), allocator);
    this.#fill = (target) => read(target, 0);
  }

  /** Fills `target` with `rows`, or leaves it alone if an index is wrong. Throws a `Fault` on overflow. */
  readInto(target: Uint8Array, rows: Rows): void {
    this.#rows = rows;
    for (let i = 0; i < rows.length; i++) this.#rowAt(i);
    this.#fill(target);
    this.#rows = NO_ROWS;
  }

  #rowAt(index: number): number {
    const row = this.#rows[index];
    if (typeof row === "number" || typeof row === "bigint") return resolveIndex(Number(row), this.#height, 0);
    const advice = Array.isArray(row) ? "For a range, use slice([start, end])." : "Write take(rows.map(Number)).";
    throw mustBe("Each row of take()", "a number", row, typeof row === "string" || Array.isArray(row) ? advice : "");
  }
}

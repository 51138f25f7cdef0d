import { fetchingOf, someLeaf } from "../engine/source.ts";
import type { ByName } from "../format/entries.ts";
import { type Part, resolve } from "../listing/part.ts";

/** Enough for every thread and every connection to have work. */
const BATCH_BYTES = 2 ** 26;

/** Splits `parts` into consecutive batches, each of which one job reads. */
export function* batchesOf(parts: ByName<Part>): Generator<ByName<Part>> {
  let batch = new Map<string, Part>();
  let byteLength = 0;
  for (const [name, part] of parts) {
    // Do not split if the server ignores ranges, since each job would download the file from its start again.
    const isFull = byteLength > 0 && byteLength + part.byteLength > BATCH_BYTES &&
      !someLeaf(resolve(part), ({ source }) => fetchingOf(source)?.sequential);
    if (isFull) {
      yield batch;
      batch = new Map();
      byteLength = 0;
    }
    batch.set(name, part);
    byteLength += part.byteLength;
  }
  yield batch;
}

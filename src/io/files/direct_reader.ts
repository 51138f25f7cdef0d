import { constants } from "node:fs";
import { bytesBeforeAligned } from "../../../ffi/file_io.ts";
import { HUGE_PAGE_BYTES } from "../../../ffi/runtime.ts";
import { settleAll } from "../../engine/limiter.ts";

/** O_DIRECT wants the address, the offset and the length to be multiples of the disk's block. */
const BLOCK_BYTES = 4096;
const MIN_DIRECT_BYTES = 2 ** 20;
/** With eight reads in flight, this is a disk of about 400 MB/s. */
const SLOW_BYTES_PER_MS = 50_000;
const MAX_SLOW_READS = 16;

interface Readable {
  isCold(byteOffset: number, byteLength: number): boolean;
  readOnThread(target: Uint8Array, byteOffset: number, direct: boolean): Promise<void>;
}

/**
 * Reads what is not in the page cache straight from the disk, which spares the processor from filling the cache and
 * copying out of it. A slow disk gains nothing by that, so it goes back to the cache, which helps the next load.
 */
export class DirectReader {
  readonly #file: Readable;
  #slowReads = constants.O_DIRECT ? 0 : MAX_SLOW_READS;

  constructor(file: Readable) {
    this.#file = file;
  }

  async readInto(target: Uint8Array, byteOffset: number): Promise<void> {
    const file = this.#file;
    const worthwhile = this.#slowReads < MAX_SLOW_READS && target.length >= MIN_DIRECT_BYTES &&
      file.isCold(byteOffset, target.length);
    if (!worthwhile) return file.readOnThread(target, byteOffset, false);

    const head = (BLOCK_BYTES - byteOffset % BLOCK_BYTES) % BLOCK_BYTES;
    const landing = bytesBeforeAligned(target, BLOCK_BYTES);
    const length = Math.floor((target.length - Math.max(head, landing)) / BLOCK_BYTES) * BLOCK_BYTES;
    // Bun has one reading thread per core. With the pages ready, those threads only wait for the disk.
    for (let at = 0; at < target.length; at += HUGE_PAGE_BYTES) target[at] = 0;
    const started = performance.now();
    const readEdges = (): Promise<void>[] => [
      file.readOnThread(target.subarray(0, head), byteOffset, false),
      file.readOnThread(target.subarray(head + length), byteOffset + head + length, false),
    ];
    const middle = file.readOnThread(target.subarray(landing, landing + length), byteOffset + head, true);
    const results = await Promise.allSettled([middle, ...landing === head ? readEdges() : []]);
    if (results.some(({ status }) => status === "rejected")) {
      // Some file systems refuse O_DIRECT. Any other cause shows again in the plain read.
      this.#slowReads = MAX_SLOW_READS;
      return file.readOnThread(target, byteOffset, false);
    }
    this.#slowReads = length / (performance.now() - started) < SLOW_BYTES_PER_MS ? this.#slowReads + 1 : 0;
    if (landing === head) return;
    target.copyWithin(head, landing, landing + length);
    await settleAll(readEdges());
  }
}

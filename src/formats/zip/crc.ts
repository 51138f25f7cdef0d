import { nodeProcess } from "../../../ffi/runtime.ts";

/** Until this many bytes have been checked in total, our own loop finishes sooner than `node:zlib` would load. */
const ZLIB_THRESHOLD_BYTES = 2 ** 18;

let seenBytes = 0;
/** Row `n` has the CRC of each byte with `n` zeros after it, so that four bytes are taken in one step. */
let table: Int32Array | undefined;

/** Node's zlib, where there is one. Loading it takes Bun longer than a whole `inspect`, so it is loaded when needed. */
export function zlib(): typeof import("node:zlib") | undefined {
  return nodeProcess()?.getBuiltinModule("node:zlib");
}

/** The CRC-32 of zip, continued from `crc` over `bytes`. */
export function crc32(bytes: Uint8Array, crc: number): number {
  seenBytes += bytes.length;
  const native = seenBytes > ZLIB_THRESHOLD_BYTES ? zlib()?.crc32 : undefined;
  return native ? native(bytes, crc) : portableCrc32(bytes, crc);
}

/** CRC-32 in plain JavaScript, since browsers have no API for it. */
function portableCrc32(bytes: Uint8Array, before: number): number {
  table ??= makeTable();
  const rows = table;
  const words = new DataView(bytes.buffer, bytes.byteOffset);
  const { length } = bytes;
  let crc = ~before;
  let at = 0;
  for (; at + 4 <= length; at += 4) {
    crc ^= words.getInt32(at, true);
    crc = rows[768 + (crc & 255)] ^ rows[512 + (crc >>> 8 & 255)] ^ rows[256 + (crc >>> 16 & 255)] ^ rows[crc >>> 24];
  }
  for (; at < length; at++) crc = rows[(crc ^ bytes[at]) & 255] ^ crc >>> 8;
  return ~crc >>> 0;
}

function makeTable(): Int32Array {
  return new Int32Array(1024).map((_, i) => {
    let crc = i & 255;
    for (let bits = 8 * (1 + (i >> 8)); bits > 0; bits--) crc = crc & 1 ? 0xedb88320 ^ crc >>> 1 : crc >>> 1;
    return crc;
  });
}

// Zip, with its 64-bit extension. Libraries for it copy members out, and we need to know where they lie.
import process from "node:process";
import { inputOf } from "../../engine/source.ts";
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { readFrom } from "../../tensor/read.ts";
import { bytesOf, Cursor, type Extent, isListingOnly, partOf, type Unpacker } from "./extent.ts";
import { checkGrowth, corrupt, LIMITS, overLimit, partOfCheckpoint } from "./faults.ts";

const LOCAL_HEADER = 0x04034b50, DIRECTORY_ENTRY = 0x02014b50, END = 0x06054b50;
const ZIP64_END = 0x06064b50, ZIP64_LOCATOR = 0x07064b50, ZIP64_EXTRA = 1, IN_ZIP64 = 0xffffffff;
const END_BYTES = 22, LOCATOR_BYTES = 20, ZIP64_END_BYTES = 56, STORED = 0, DEFLATED = 8;
const CHECK_BYTES = 2 ** 18;
/** The members that a PyTorch archive's listing never reads. */
const STORAGE_NAME = /^[^/]*\/(?:(?:data|constants)\/\d+|version|\.data\/.*)$/;

/** One file of an archive, inflated if need be. */
export interface Member extends Extent {
  readonly crc: number;
}

// Loading it takes Bun longer than a whole `inspect`, so only those who meet an archive pay for it.
const zlib = (): typeof import("node:zlib") => process.getBuiltinModule("node:zlib");
const decoder = new TextDecoder();
/** Shared by all checks: none holds bytes in it across a step. */
let checkBuffer: Uint8Array | undefined;

/** Lists the files of an archive by name. Throws a `Fault`. */
export function readZip(file: Extent, unpacker: Unpacker): Map<string, Member> {
  const { start, count } = findDirectory(file), directory = new Cursor(file, start), locals = new Cursor(file);
  const members = new Map<string, Member>(), folded = new Set<string>();
  let packedBytes = 0, inflatedBytes = 0;
  for (let i = 0; i < count; i++) {
    const { name, flags, method, crc, packedLength, byteLength, headerOffset } = readEntry(directory);
    if (name.endsWith("/") && byteLength === 0) continue;
    // PyTorch ignores case when it looks a member up.
    const lower = name.toLowerCase();
    if (members.has(lower) || folded.has(lower)) throw corrupt(`its archive has ${quote(name)} twice`);
    if (lower !== name) folded.add(lower);
    if (flags % 2 === 1 || (method !== STORED && method !== DEFLATED)) {
      throw new Fault(
        "unsupported-checkpoint",
        `${quote(name)} is encrypted, or compressed by a method other than deflate.`,
      );
    }

    // Finding where a storage starts would take a request of its own, and listing does not need it.
    const isSkipped = isListingOnly(file) && STORAGE_NAME.test(name);
    const packed = partOf(file, isSkipped ? headerOffset : dataOffsetOf(name, locals, headerOffset), packedLength);
    if ((packedBytes += packedLength) > file.byteLength) throw corrupt("the members of its archive overlap");
    if (method === STORED && packedLength !== byteLength) throw corrupt(`the two sizes of ${quote(name)} disagree`);
    if (method === DEFLATED) {
      if (byteLength > LIMITS.inflatedMemberBytes) {
        throw overLimit("the inflated size of one member", LIMITS.inflatedMemberBytes);
      }
      checkGrowth("inflated size", inflatedBytes += byteLength, file.byteLength);
    }
    const { source, byteOffset } = method === STORED
      ? packed
      : unpacker.extent(byteLength, () => inflate(name, packed, byteLength));
    members.set(name, { source, byteOffset, byteLength, crc });
  }
  return members;
}

function dataOffsetOf(name: string, cursor: Cursor, headerOffset: number): number {
  cursor.position = headerOffset;
  if (cursor.u32() !== LOCAL_HEADER) throw corrupt(`the header of ${quote(name)} is damaged`);
  cursor.position += 22;
  return headerOffset + 30 + cursor.u16() + cursor.u16();
}

/** Checks the CRCs of `members`, and yields the number of bytes after each step. Throws a `Fault`. */
export function* checkMembers(members: Iterable<readonly [string, Member]>): Generator<number> {
  const { crc32 } = zlib();
  for (const [name, { source, byteOffset, byteLength, crc }] of members) {
    // PyTorch can be told to write no checksums.
    if (crc === 0) continue;
    let actual = 0;
    for (let done = 0; done < byteLength; done += CHECK_BYTES) {
      const bytes = (checkBuffer ??= new Uint8Array(CHECK_BYTES)).subarray(0, Math.min(CHECK_BYTES, byteLength - done));
      readFrom(inputOf(source), bytes, byteOffset + done);
      actual = crc32(bytes, actual);
      yield bytes.length;
    }
    if (actual !== crc) throw corrupt(`${quote(name)} fails its CRC, so its bytes are damaged`);
  }
}

function findDirectory(file: Extent): { start: number; count: number } {
  // A comment of up to 65,535 bytes may follow the end record.
  const tailStart = Math.max(0, file.byteLength - END_BYTES - 0xffff);
  const tail = new DataView(bytesOf(partOf(file, tailStart)).buffer);
  let at = tail.byteLength - END_BYTES;
  while (at >= 0 && tail.getUint32(at, true) !== END) at--;
  if (at < 0) throw corrupt("its archive has no directory at the end, so it is cut off");

  const cursor = new Cursor(file, Math.max(0, tailStart + at - LOCATOR_BYTES));
  if (cursor.u32() !== ZIP64_LOCATOR) {
    checkIsOneArchive(file, tail.getUint32(at + 16, true) + tail.getUint32(at + 12, true), tailStart + at);
    return { start: tail.getUint32(at + 16, true), count: tail.getUint16(at + 10, true) };
  }
  cursor.position += 4;
  cursor.position = cursor.u64();
  checkIsOneArchive(file, cursor.position, tailStart + at - LOCATOR_BYTES - ZIP64_END_BYTES);
  if (cursor.u32() !== ZIP64_END) throw corrupt("the end of its archive is damaged");
  cursor.position += 28;
  const count = cursor.u64();
  cursor.position += 8;
  return { start: cursor.u64(), count };
}

/** Offsets count from the start of an archive. If they fall short of its real end, another archive comes first. */
function checkIsOneArchive(file: Extent, claimedEnd: number, actualEnd: number): void {
  if (claimedEnd >= actualEnd || new Cursor(file, actualEnd - claimedEnd).u32() !== LOCAL_HEADER) return;
  throw partOfCheckpoint(
    "several archives in a row, as each rank of PyTorch's distributed checkpoints writes them",
  );
}

interface DirectoryEntry {
  readonly name: string;
  readonly flags: number;
  readonly method: number;
  readonly crc: number;
  readonly packedLength: number;
  readonly byteLength: number;
  readonly headerOffset: number;
}

function readEntry(cursor: Cursor): DirectoryEntry {
  if (cursor.u32() !== DIRECTORY_ENTRY) throw corrupt("the directory of its archive is damaged");
  cursor.position += 4;
  const flags = cursor.u16(), method = cursor.u16();
  cursor.position += 4;
  const crc = cursor.u32();
  let packedLength = cursor.u32(), byteLength = cursor.u32();
  const nameLength = cursor.u16(), extraLength = cursor.u16(), commentLength = cursor.u16();
  cursor.position += 8;
  let headerOffset = cursor.u32();
  const name = decoder.decode(cursor.bytes(nameLength)), extraEnd = cursor.position + extraLength;
  while (cursor.position + 4 <= extraEnd) {
    const id = cursor.u16(), next = cursor.u16() + cursor.position;
    if (id === ZIP64_EXTRA) {
      if (byteLength === IN_ZIP64) byteLength = cursor.u64();
      if (packedLength === IN_ZIP64) packedLength = cursor.u64();
      if (headerOffset === IN_ZIP64) headerOffset = cursor.u64();
    }
    cursor.position = next;
  }
  cursor.position = extraEnd + commentLength;
  return { name, flags, method, crc, packedLength, byteLength, headerOffset };
}

function inflate(name: string, packed: Extent, byteLength: number): Uint8Array {
  const input = bytesOf(packed);
  try {
    // One chunk of the right size spares a second copy.
    const bytes = zlib().inflateRawSync(input, {
      maxOutputLength: byteLength + 1,
      chunkSize: Math.max(64, byteLength + 1),
    });
    if (bytes.length === byteLength) return bytes;
  } catch {
    // Reported below, like any other wrong size.
  }
  throw corrupt(`${quote(name)} does not inflate to the ${byteLength} bytes that it claims`);
}

// A reader for zip and zip64. Zip libraries copy members out, but we need their offsets, to read tensors in place.
import { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { bytesOf, Cursor, type Extent, isListingOnly, partOf, prefetch, startOf } from "../extent.ts";
import { checkGrowth, corrupt, LIMITS, overLimit, partOfCheckpoint } from "../faults.ts";
import { previewOf } from "../preview.ts";
import { inflateMethod, type ZipMember, zipMemberOf } from "./member.ts";
import type { Unpacker } from "./unpacker.ts";

const LOCAL_HEADER = 0x04034b50;
const DIRECTORY_ENTRY = 0x02014b50;
const END = 0x06054b50;
const ZIP64_END = 0x06064b50;
const ZIP64_LOCATOR = 0x07064b50;
const ZIP64_EXTRA = 1;
const IN_ZIP64 = 0xffffffff;
const END_BYTES = 22;
const LOCATOR_BYTES = 20;
const ZIP64_END_BYTES = 56;
const STORED = 0;
const DEFLATED = 8;
const LOCAL_HEADER_BYTES = 30;
const SMALL_MEMBER_BYTES = 2 ** 15;
/** A comment of up to 65,535 bytes may follow the end record. */
const TAIL_BYTES = END_BYTES + 0xffff;
/** The members that a PyTorch archive's listing never reads. */
const STORAGE_NAME = /^[^/]*\/(?:(?:data|constants)\/\d+|version|\.data\/.*)$/;

const decoder = new TextDecoder();

/** Lists the files of an archive by name. Throws a `Fault`. */
export function readZip(file: Extent, unpacker: Unpacker): Map<string, ZipMember> {
  const { start, count } = findDirectory(file);
  const directory = new Cursor(file, start);
  // Buffer the reads of local headers only if the members are small, so that one read covers several headers.
  const isSparse = previewOf(file.source) || file.byteLength / count > SMALL_MEMBER_BYTES;
  const locals = new Cursor(file, 0, isSparse ? LOCAL_HEADER_BYTES : undefined);
  prefetch(file, function* () {
    const ahead = new Cursor(file, start);
    for (let i = 0; i < count; i++) yield partOf(file, readEntry(ahead).headerOffset, LOCAL_HEADER_BYTES);
  });
  const members = new Map<string, ZipMember>();
  const folded = new Set<string>();
  let packedBytes = 0;
  let inflatedBytes = 0;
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

    // In a remote file, reading a storage's local header costs a request, and listing the tensors does not need it.
    const isSkipped = isListingOnly(file) && STORAGE_NAME.test(name);
    const packed = partOf(file, isSkipped ? headerOffset : dataOffsetOf(name, locals, headerOffset), packedLength);
    packedBytes += packedLength;
    if (packedBytes > file.byteLength) throw corrupt("the members of its archive overlap");
    if (method === STORED && packedLength !== byteLength) throw corrupt(`the two sizes of ${quote(name)} disagree`);
    if (method === DEFLATED) {
      if (byteLength > LIMITS.inflatedMemberBytes) {
        throw overLimit("the inflated size of one member", LIMITS.inflatedMemberBytes);
      }
      inflatedBytes += byteLength;
      checkGrowth("inflated size", inflatedBytes, file.byteLength);
    }
    const content = method === STORED ? packed : unpacker.extent(packed, inflateMethod(name, byteLength));
    members.set(name, zipMemberOf(name, content, crc));
  }
  return members;
}

/** The start and the end of an archive, which are enough to list one that holds a single tensor. */
export function endsOf(file: Extent): Extent[] {
  return [startOf(file, 2 ** 12), partOf(file, Math.max(0, file.byteLength - TAIL_BYTES))];
}

function dataOffsetOf(name: string, cursor: Cursor, headerOffset: number): number {
  cursor.position = headerOffset;
  if (cursor.u32() !== LOCAL_HEADER) throw corrupt(`the header of ${quote(name)} is damaged`);
  cursor.position += 22;
  return headerOffset + LOCAL_HEADER_BYTES + cursor.u16() + cursor.u16();
}

function findDirectory(file: Extent): { start: number; count: number } {
  const tailStart = Math.max(0, file.byteLength - TAIL_BYTES);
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

/**
 * Throws if the file is several archives in a row. Offsets count from the start of the last one, so its end record then
 * lies further into the file than it claims.
 */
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
  const flags = cursor.u16();
  const method = cursor.u16();
  cursor.position += 4;
  const crc = cursor.u32();
  let packedLength = cursor.u32();
  let byteLength = cursor.u32();
  const nameLength = cursor.u16();
  const extraLength = cursor.u16();
  const commentLength = cursor.u16();
  cursor.position += 8;
  let headerOffset = cursor.u32();
  const name = decoder.decode(cursor.bytes(nameLength));
  const extraEnd = cursor.position + extraLength;
  while (cursor.position + 4 <= extraEnd) {
    const id = cursor.u16();
    const next = cursor.u16() + cursor.position;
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

// The files of a zip archive: inflating them, and checking their CRCs.
import { countGarbage } from "../../../ffi/garbage.ts";
import { Cache, shared } from "../../engine/cache.ts";
import { type ByteSource, inputOf } from "../../engine/source.ts";
import type { Fault } from "../../format/errors.ts";
import { quote } from "../../format/text.ts";
import { MAX_GAP_BYTES } from "../../tensor/gather.ts";
import { readFrom } from "../../tensor/read.ts";
import { bytesOf, type Extent } from "../extent.ts";
import { corrupt } from "../faults.ts";
import { previewOf } from "../preview.ts";
import { crc32, zlib } from "./crc.ts";
import type { UnpackMethod } from "./unpacker.ts";

const CHECK_BYTES = 2 ** 18;
const FETCHED_CHECK_BYTES = 2 ** 23;
const MEMBER_GARBAGE_BYTES = 500;

/** One file of an archive, inflated if need be. */
export interface ZipMember extends Extent {
  /** Its CRC-32 as a signed integer. 0 once it has been checked, or if PyTorch was told not to compute one. */
  crc: number;
}

type NamedMember = readonly [name: string, ZipMember];

/** One buffer serves all checks, since none of them uses its contents after a `yield`. */
let checkBuffer: Uint8Array | undefined;

/** Makes a member. One in a remote file or a blob verifies its own CRC, before it gives a job any of its bytes. */
export function zipMemberOf(name: string, { source, byteOffset, byteLength }: Extent, crc: number): ZipMember {
  // Convert to small integers, which V8 stores inline. It would allocate each other number, for 100,000 members.
  [byteOffset, byteLength, crc] = [Math.trunc(byteOffset), Math.trunc(byteLength), crc | 0];
  if (crc === 0 || !previewOf(source)) return { source, byteOffset, byteLength, crc };
  const inner = source as ByteSource;
  const checks = new Cache<string, Promise<void>>(1);
  async function check(signal?: AbortSignal): Promise<void> {
    const buffer = new Uint8Array(Math.min(FETCHED_CHECK_BYTES, byteLength));
    let actual = 0;
    for (let done = 0; done < byteLength; done += buffer.length) {
      const bytes = buffer.subarray(0, byteLength - done);
      signal?.throwIfAborted();
      await inner.readInto!(bytes, byteOffset + done, signal);
      actual = crc32(bytes, actual);
    }
    if ((actual | 0) !== crc) throw damaged(name);
  }
  async function readInto(target: Uint8Array, at: number, signal?: AbortSignal): Promise<void> {
    const isWhole = target.length === byteLength;
    if (!isWhole) await shared(checks, { key: name, byteLength: 0 }, () => check(signal));
    await inner.readInto!(target, at, signal);
    if (isWhole && (crc32(target, 0) | 0) !== crc) throw damaged(name);
  }
  return { source: { ...inner, readInto }, byteOffset, byteLength, crc };
}

/** Checks the CRCs of `members`, each once, and yields the number of bytes after each step. Throws a `Fault`. */
export function* checkMembers(members: Iterable<NamedMember>): Generator<number> {
  let run: NamedMember[] = [];
  for (const named of members) {
    if (named[1].crc === 0) continue;
    if (run.length > 0 && !fitsInOneRead(named[1], run[0][1], run.at(-1)![1])) {
      yield* checkRun(run);
      run = [];
    }
    run.push(named);
  }
  if (run.length > 0) yield* checkRun(run);
}

/** Whether one read can cover `next` along with the members from `first` to `last`. */
function fitsInOneRead(next: ZipMember, first: ZipMember, last: ZipMember): boolean {
  const gap = next.byteOffset - endOf(last);
  return next.source === first.source && gap >= 0 && gap < MAX_GAP_BYTES &&
    endOf(next) - first.byteOffset <= CHECK_BYTES && !previewOf(next.source);
}

/** Checks one member of any size, or several small neighbours with a single read. */
function* checkRun(run: readonly NamedMember[]): Generator<number> {
  const { source, byteOffset } = run[0][1];
  const end = endOf(run.at(-1)![1]);
  const sums = run.map(() => 0);
  checkBuffer ??= new Uint8Array(CHECK_BYTES);
  for (let at = byteOffset; at < end; at += CHECK_BYTES) {
    const bytes = checkBuffer.subarray(0, end - at);
    readFrom(inputOf(source), bytes, at);
    run.forEach(([, member], i) => {
      sums[i] = crc32(bytes.subarray(Math.max(0, member.byteOffset - at), endOf(member) - at), sums[i]);
    });
    countGarbage(run.length * MEMBER_GARBAGE_BYTES);
    yield bytes.length;
  }
  run.forEach(([name, member], i) => {
    if (member.crc !== 0 && member.crc !== (sums[i] | 0)) throw damaged(name);
    member.crc = 0;
  });
}

function endOf({ byteOffset, byteLength }: Extent): number {
  return byteOffset + byteLength;
}

function damaged(name: string): Fault {
  return corrupt(`${quote(name)} fails its CRC, so its bytes are damaged`);
}

/** How to inflate the member `name`. */
export function inflateMethod(name: string, byteLength: number): UnpackMethod {
  const fault = (): Fault => corrupt(`${quote(name)} does not inflate to the ${byteLength} bytes that it claims`);
  return {
    byteLength,
    unpackSync(packed) {
      const input = bytesOf(packed);
      try {
        // With one chunk that fits the whole result, zlib does not have to concatenate chunks.
        const room = { maxOutputLength: byteLength + 1, chunkSize: Math.max(64, byteLength + 1) };
        const bytes = zlib()!.inflateRawSync(input, room);
        if (bytes.length === byteLength) return bytes;
      } catch {
        // Reported below, like any other wrong size.
      }
      throw fault();
    },
    async unpackAsync(packed) {
      const bytes = new Uint8Array(byteLength);
      let length = 0;
      // `set` throws as soon as the output exceeds the stated size, which stops a zip bomb.
      const filling = new WritableStream<Uint8Array>({
        write(chunk): void {
          bytes.set(chunk, length);
          length += chunk.length;
        },
      });
      await new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate-raw")).pipeTo(filling)
        .catch(() => Promise.reject(fault()));
      if (length !== byteLength) throw fault();
      return bytes;
    },
  };
}

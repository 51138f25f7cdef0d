// Version 1 of the seal: the checksums and the signature in a file's metadata. docs/seal-format.md specifies it.
import { DIGEST_BYTES } from "../engine/digests.ts";
import { type Steps, wait } from "../engine/steps.ts";
import type { Entry } from "../format/entries.ts";
import type { Header } from "../format/header_reader.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { latin1BytesOf } from "../format/latin1.ts";
import { compareUtf8, quote } from "../format/text.ts";
import { isSealed, isSigned, SEAL_PREFIX } from "../write/stale.ts";
import { checkHint, type Cryptography, hexOf, refusal } from "./trust.ts";

export const VERSION = "1";
export const SIGNATURE_BYTES = 64;
const DOMAIN = "tensorfile seal";
const MIN_CHUNK_BYTES = 2 ** 12;
const MAX_CHUNK_BYTES = 2 ** 26;
/** The checksum and the signature are computed from the signed message, so they are not part of it. */
const OUTSIDE = [`${SEAL_PREFIX}checksum`, `${SEAL_PREFIX}signature`];

/** What a seal covers of a tensor. */
export type Sealed = Omit<Entry, "listing" | "source">;

/** A file's place in a set of shards. */
export interface Membership {
  readonly set: string;
  /** From 1. */
  readonly number: number;
  readonly count: number;
}

/** What a seal says of a file's data, once the header has passed. */
export interface Seal {
  readonly chunkBytes: number;
  /** One SHA-256 per chunk, end to end. */
  readonly digests: Uint8Array;
  readonly membership: Membership | undefined;
}

/** About 4,096 chunks, of 256 KiB to 16 MiB. A terabyte then takes 2.7 MB of header. */
export function chunkBytesFor(dataBytes: number): number {
  return Math.min(2 ** 24, Math.max(2 ** 18, 2 ** Math.ceil(Math.log2(dataBytes / 4096))));
}

/** Checks a header against its seal: by the signature, or without a signer by the checksum. Throws a `Fault`. */
export function* checkSeal(header: Header, dataBytes: number, { signer, digest }: Cryptography): Steps<Seal> {
  const { metadata, dataOffset, unknownField } = header;
  const field = (name: string): string | undefined => metadata[SEAL_PREFIX + name];
  if (signer ? !isSigned(metadata) : !isSealed(metadata)) {
    throw refusal(signer ? "it is not signed, or its signature was removed" : "it has no checksums");
  }
  if (field("version") !== VERSION) {
    throw refusal(`its seal has the version ${quote(field("version") ?? "")}, and this release knows ${VERSION}`);
  }
  if (unknownField !== undefined) {
    throw refusal(`an entry of its header has the field ${quote(unknownField)}, which no seal covers`);
  }
  const message = messageOf([...header.entries.values()], metadata, dataOffset);
  if (signer) {
    if (signer.fingerprint) checkHint(field("key") ?? "", signer.fingerprint);
    const signature = decode(field("signature"), SIGNATURE_BYTES);
    if (
      field("algorithm") !== signer.algorithm() || !signature || !(yield* wait(signer.hasSigned(message, signature)))
    ) {
      throw refusal("its signature does not match. A name, dtype, shape, offset or metadata value has been changed");
    }
  }
  if (field("checksum") !== hexOf(yield* wait(digest(message)))) {
    throw refusal("its header fails its checksum. A name, dtype, shape, offset or metadata value has been changed");
  }

  const chunkBytes = /^[1-9]\d*$/.test(field("chunk_size") ?? "") ? Number(field("chunk_size")) : 0;
  const digests = decode(field("digests"), DIGEST_BYTES * Math.ceil(dataBytes / chunkBytes));
  const set = field("set");
  const shard = field("shard");
  const [, number, count] = /^([1-9]\d*)\/([1-9]\d*)$/.exec(shard ?? "") ?? [];
  const isMember = set !== undefined || shard !== undefined;
  const hasPlace = set !== undefined && +number <= +count;
  if (chunkBytes < MIN_CHUNK_BYTES || chunkBytes > MAX_CHUNK_BYTES || !digests || isMember !== hasPlace) {
    throw refusal("its seal is malformed");
  }
  return { chunkBytes, digests, membership: hasPlace ? { set, number: +number, count: +count } : undefined };
}

/** Accepts only canonical base64. Otherwise the text of a value could be altered without changing its bytes. */
function decode(base64: string | undefined, byteLength: number): Uint8Array<ArrayBuffer> | undefined {
  try {
    const text = atob(base64 ?? "");
    return text.length === byteLength && btoa(text) === base64 ? latin1BytesOf(text) : undefined;
  } catch {
    // It has a character that base64 does not.
    return undefined;
  }
}

/** What is signed. The tensors' offsets count from `dataOffset`. */
export function messageOf(tensors: readonly Sealed[], metadata: Metadata, dataOffset = 0): Uint8Array<ArrayBuffer> {
  const sorted = tensors.toSorted((a, b) => compareUtf8(a.name, b.name));
  const keys = Object.keys(metadata).filter((key) => !OUTSIDE.includes(key)).sort(compareUtf8);
  function forEachField(add: (field: string | number) => void): void {
    for (const field of [DOMAIN, VERSION, tensors.length]) add(field);
    for (const { name, dtype, shape, byteOffset, byteLength } of sorted) {
      add(name);
      add(dtype);
      add(shape.length);
      for (const length of shape) add(length);
      add(byteOffset - dataOffset);
      add(byteOffset - dataOffset + byteLength);
    }
    add(keys.length);
    for (const key of keys) [key, metadata[key]].forEach(add);
  }

  let room = 0;
  let end = 0;
  // A UTF-16 unit takes at most three bytes of UTF-8.
  forEachField((field) => {
    room += 8 + (typeof field === "string" ? 3 * field.length : 0);
  });
  const message = new Uint8Array(room);
  const numbers = new DataView(message.buffer);
  forEachField((field) => {
    const value = typeof field === "string" ? writeText(field, message, end + 8) : field;
    numbers.setUint32(end, value % 2 ** 32, true);
    numbers.setUint32(end + 4, Math.floor(value / 2 ** 32), true);
    end += 8 + (typeof field === "string" ? value : 0);
  });
  return message.subarray(0, end);
}

/** Writes UTF-8, and returns its length. For a short name, a loop is several times faster than the encoder. */
function writeText(text: string, target: Uint8Array, at: number): number {
  let length = 0;
  for (const end = text.length < 256 ? text.length : 0; length < end && text.charCodeAt(length) < 0x80; length++) {
    target[at + length] = text.charCodeAt(length);
  }
  return length === text.length ? length : new TextEncoder().encodeInto(text, target.subarray(at)).written;
}

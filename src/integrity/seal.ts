// Version 1 of the seal: the checksums and the signature in a file's metadata. docs/seal-format.md specifies it.
import { Buffer } from "node:buffer";
import { createHash, type KeyObject, sign, verify } from "node:crypto";
import { DIGEST_BYTES } from "../engine/digests.ts";
import type { Entry } from "../format/entries.ts";
import { Fault } from "../format/errors.ts";
import type { Header } from "../format/header_reader.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { compareUtf8, quote } from "../format/text.ts";
import { isSealed, isSigned, SEAL_PREFIX } from "../model/stale.ts";
import { algorithmOf, checkHint, fingerprintOf } from "./keys.ts";

const DOMAIN = "tensorfile seal", VERSION = "1", SIGNATURE_BYTES = 64;
const MIN_CHUNK_BYTES = 2 ** 12, MAX_CHUNK_BYTES = 2 ** 26;
/** The two that are made from the message, and so are not in it. */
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

/**
 * `metadata` with a seal. Without `tensors`, the checksum and the signature are blanks of the right length, so that the
 * header has its final size before the data is known.
 */
export function withSeal(
  metadata: Metadata,
  { chunkBytes, digests, membership }: Seal,
  { key, tensors }: { key: KeyObject | undefined; tensors?: readonly Sealed[] },
): Metadata {
  const add = (base: Metadata, fields: Record<string, string | undefined>): Metadata =>
    toMetadata([
      ...Object.entries(base),
      ...Object.entries(fields).flatMap(([name, text]) =>
        text === undefined ? [] : [[SEAL_PREFIX + name, text] as const]
      ),
    ]);
  const covered = add(metadata, {
    version: VERSION,
    algorithm: key ? algorithmOf(key) : "none",
    key: key && fingerprintOf(key),
    chunk_size: String(chunkBytes),
    digests: Buffer.from(digests).toString("base64"),
    set: membership?.set,
    shard: membership && `${membership.number}/${membership.count}`,
  });
  const message = tensors && messageOf(tensors, covered);
  const signature = key && (message ? sign(hashFor(key), message, rawSigning(key)) : Buffer.alloc(SIGNATURE_BYTES));
  return add(covered, { checksum: checksumOf(message ?? new Uint8Array()), signature: signature?.toString("base64") });
}

/** Checks a header against its seal: by the signature, or without `key` by the checksum. Throws a `Fault`. */
export function checkSeal(header: Header, dataBytes: number, key: KeyObject | undefined): Seal {
  const { metadata, dataOffset, unknownField } = header;
  const field = (name: string): string | undefined => metadata[SEAL_PREFIX + name];
  if (key ? !isSigned(metadata) : !isSealed(metadata)) {
    throw refusal(key ? "it is not signed, or its signature was removed" : "it has no checksums");
  }
  if (field("version") !== VERSION) {
    throw refusal(`its seal has the version ${quote(field("version") ?? "")}, and this release knows ${VERSION}`);
  }
  if (unknownField !== undefined) {
    throw refusal(`an entry of its header has the field ${quote(unknownField)}, which no seal covers`);
  }
  const message = messageOf([...header.entries.values()], metadata, dataOffset);
  if (key) {
    checkHint(field("key") ?? "", key);
    const signature = decode(field("signature"), SIGNATURE_BYTES);
    if (field("algorithm") !== algorithmOf(key) || !signature || !isSignedBy(key, message, signature)) {
      throw refusal("its signature does not match. A name, dtype, shape, offset or metadata value has been changed");
    }
  }
  if (field("checksum") !== checksumOf(message)) {
    throw refusal("its header fails its checksum. A name, dtype, shape, offset or metadata value has been changed");
  }

  const chunkBytes = /^[1-9]\d*$/.test(field("chunk_size") ?? "") ? Number(field("chunk_size")) : 0;
  const digests = decode(field("digests"), DIGEST_BYTES * Math.ceil(dataBytes / chunkBytes));
  const set = field("set"),
    shard = field("shard"),
    [, number, count] = /^([1-9]\d*)\/([1-9]\d*)$/.exec(shard ?? "") ?? [];
  const isMember = set !== undefined || shard !== undefined, hasPlace = set !== undefined && +number <= +count;
  if (chunkBytes < MIN_CHUNK_BYTES || chunkBytes > MAX_CHUNK_BYTES || !digests || isMember !== hasPlace) {
    throw refusal("its seal is malformed");
  }
  return { chunkBytes, digests, membership: hasPlace ? { set, number: +number, count: +count } : undefined };
}

/** Whether a file says that `key` has signed it. That is only a claim. */
export function namesKey(metadata: Metadata, key: KeyObject): boolean {
  return isSigned(metadata) && metadata[`${SEAL_PREFIX}key`] === fingerprintOf(key);
}

/** The fault for a file that cannot be trusted. */
export function refusal(reason: string): Fault {
  return new Fault("integrity", `${reason}.`);
}

/** Only the one spelling is taken: with another, a value could change while its bytes stay the same. */
function decode(base64: string | undefined, byteLength: number): Uint8Array | undefined {
  const bytes = Buffer.from(base64 ?? "", "base64");
  return bytes.length === byteLength && bytes.toString("base64") === base64 ? bytes : undefined;
}

function hashFor(key: KeyObject): string | null {
  return algorithmOf(key) === "ed25519" ? null : "sha256";
}

function rawSigning(key: KeyObject): { key: KeyObject; dsaEncoding: "ieee-p1363" } {
  return { key, dsaEncoding: "ieee-p1363" };
}

function isSignedBy(key: KeyObject, message: Uint8Array, signature: Uint8Array): boolean {
  try {
    return verify(hashFor(key), message, rawSigning(key), signature);
  } catch {
    // Deno throws on a number that is outside the curve's range.
    return false;
  }
}

/** The `checksum` of a message. */
export function checksumOf(message: Uint8Array): string {
  return createHash("sha256").update(message).digest("hex");
}

/** What is signed. The tensors' offsets count from `dataOffset`. */
export function messageOf(tensors: readonly Sealed[], metadata: Metadata, dataOffset = 0): Uint8Array {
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

  let room = 0, end = 0;
  // A UTF-16 unit takes at most three bytes of UTF-8.
  forEachField((field) => room += 8 + (typeof field === "string" ? 3 * field.length : 0));
  const message = Buffer.alloc(room);
  forEachField((field) => {
    const value = typeof field === "string" ? message.write(field, end + 8) : field;
    message.writeUInt32LE(value % 2 ** 32, end);
    message.writeUInt32LE(Math.floor(value / 2 ** 32), end + 4);
    end += 8 + (typeof field === "string" ? value : 0);
  });
  return message.subarray(0, end);
}

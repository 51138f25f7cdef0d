import { Buffer } from "node:buffer";
import type { KeyObject } from "node:crypto";
import { giveBackBuffer, isSpare, takeBuffer, withBuffer } from "../engine/buffers.ts";
import { DIGEST_BYTES, type Overlap, overlapsOf, sha256 } from "../engine/digests.ts";
import { settleAll } from "../engine/limiter.ts";
import { explain, UsageError } from "../format/errors.ts";
import { LENGTH_BYTES } from "../format/header_reader.ts";
import { type Metadata, toMetadata } from "../format/header_scanner.ts";
import { type Layout, startOfHeader } from "../format/header_writer.ts";
import { checkOptions } from "../format/options.ts";
import type { Reserve } from "../write/arrange.ts";
import { inputsOf } from "../write/inputs.ts";
import type { Savable } from "../write/nested.ts";
import { destinationOf, SAVE_OPTIONS, type SaveOptions } from "../write/save.ts";
import type { Destination, Sink } from "../write/sink.ts";
import { isSealKey, SEAL_PREFIX } from "../write/stale.ts";
import { type Saved, writeInputs } from "../write/write.ts";
import { digestOnPool } from "./checked_source.ts";
import { algorithmOf, fingerprintOf, keyOf, signatureOf, type Trust } from "./keys.ts";
import { chunkBytesFor, messageOf, type Seal, type Sealed, SIGNATURE_BYTES, VERSION } from "./seal.ts";
import { TRUST_OPTIONS } from "./trust.ts";

/** Options of {@linkcode sign}. */
export interface SignOptions extends SaveOptions, Trust {}

const FIRST_METADATA = toMetadata([["format", "pt"]]);

/**
 * Saves tensors or a model with a signature in each file's metadata, in one pass: it hashes the very bytes that it
 * writes. An earlier signature is replaced. Other loaders open the result as before.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { readKey } from "@tensorfile/tensorfile/integrity";
 *
 * await sign("signed.safetensors", open("gpt2"), { key: readKey("release.key") });
 * ```
 */
export async function sign<Given = never>(
  target: string | URL,
  tensors: Savable<Given>,
  options: SignOptions,
): Promise<Saved> {
  checkOptions("sign()", options ?? {}, { ...SAVE_OPTIONS, ...TRUST_OPTIONS });
  const key = keyOf(options ?? {}, "private");
  const set = crypto.randomUUID();
  const seals: Seal[] = [];
  if (key) algorithmOf(key);
  if (target instanceof WritableStream) throw new UsageError("A seal is written last, so it cannot go to a stream.");
  const reserve: Reserve = ({ metadata, tensors }, index, count) => {
    const dataBytes = tensors.reduce((sum, { byteLength }) => sum + byteLength, 0);
    const chunkBytes = chunkBytesFor(dataBytes);
    const digests = new Uint8Array(DIGEST_BYTES * Math.ceil(dataBytes / chunkBytes));
    seals[index] = { chunkBytes, digests, membership: count > 1 ? { set, number: index + 1, count } : undefined };
    // Loaders refuse metadata that lacks `format`.
    return withSeal(Object.keys(metadata).length > 0 ? metadata : FIRST_METADATA, seals[index], { key });
  };
  try {
    const inputs = inputsOf(tensors as Savable);
    const files = destinationOf(target, options, inputs.catalogs);
    const destination: Destination = {
      ...files,
      scans: true,
      open: (layouts, index) => sealing(files.open(layouts, index), layouts[index], { seal: seals[index], key }),
    };
    const saved = await writeInputs(destination, inputs, { ...options, reserve });
    return { ...saved, staleKeys: saved.staleKeys.filter((stale) => !isSealKey(stale)) };
  } catch (error) {
    throw explain("sign the tensors", error);
  }
}

/**
 * `metadata` with a seal. Without `tensors`, the checksum and the signature are blanks of the right length, so that the
 * header has its final size before the data is known.
 */
function withSeal(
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
  const signature = key && (message ? signatureOf(message, key) : new Uint8Array(SIGNATURE_BYTES));
  return add(covered, {
    checksum: sha256().update(message ?? "").digest("hex"),
    signature: signature && Buffer.from(signature).toString("base64"),
  });
}

/** Hashes what goes to `sink`, in whatever order, and then fills in the blanks of the header. */
function sealing(
  sink: Sink,
  layout: Layout,
  { seal, key }: { seal: Seal; key: KeyObject | undefined },
): Sink {
  const { chunkBytes, digests } = seal;
  const chunking = { start: layout.header.length, end: layout.byteLength, chunkBytes };
  const filling = new Map<number, { buffer: Uint8Array; filled: number }>();

  /** Hashes and writes whole chunks. They must be in our own memory, since a user's could change between the two. */
  async function store(bytes: Uint8Array, index: number): Promise<void> {
    await settleAll([
      digestOnPool(bytes, chunkBytes).then((some) => digests.set(some, index * DIGEST_BYTES)),
      sink.write(bytes, chunking.start + index * chunkBytes),
    ]);
  }

  /** Puts a chunk together from its parts. */
  async function add({ index, chunkLength, bytes, skip }: Overlap): Promise<void> {
    const chunk = filling.get(index) ?? { buffer: takeBuffer(chunkLength), filled: 0 };
    chunk.buffer.set(bytes, skip);
    chunk.filled += bytes.length;
    if (chunk.filled < chunkLength) return void filling.set(index, chunk);
    filling.delete(index);
    await store(chunk.buffer, index);
    giveBackBuffer(chunk.buffer);
  }

  /** Takes neighbouring whole chunks as one. */
  function addRun(bytes: Uint8Array, index: number): Promise<void> {
    if (isSpare(bytes)) return store(bytes, index);
    return withBuffer(bytes.length, (copy) => {
      copy.set(bytes);
      return store(copy, index);
    });
  }

  return {
    async write(bytes, byteOffset) {
      if (byteOffset < chunking.start) return await sink.write(bytes, byteOffset);
      const overlaps = [...overlapsOf(bytes, byteOffset, chunking)];
      const whole = overlaps.filter(({ bytes }) => bytes.length === chunkBytes);
      const [first] = whole;
      const run = first && bytes.subarray(first.chunkOffset - byteOffset).subarray(0, whole.length * chunkBytes);
      await settleAll([
        run && addRun(run, first.index),
        ...overlaps.filter(({ bytes }) => bytes.length < chunkBytes).map(add),
      ]);
    },
    async finish() {
      let end = 0;
      const tensors = layout.tensors.map(({ name, dtype, shape, byteLength }) => {
        const byteOffset = end;
        end += byteLength;
        return { name, dtype, shape, byteLength, byteOffset };
      });
      const start = startOfHeader(withSeal(layout.metadata, seal, { key, tensors }));
      await sink.write(new TextEncoder().encode(start), LENGTH_BYTES);
      await sink.finish();
    },
  };
}

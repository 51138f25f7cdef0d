// Verifying where there is only WebCrypto.
import { DIGEST_BYTES } from "../engine/digests.ts";
import { settleAll } from "../engine/limiter.ts";
import { runAsync } from "../engine/steps.ts";
import { TensorfileError, UsageError } from "../format/errors.ts";
import { latin1BytesOf, latin1TextOf } from "../format/latin1.ts";
import { checkOptions } from "../format/options.ts";
import { contentsOf, type ModelSource } from "../model/model_source.ts";
import { groupingOf } from "../model/weights.ts";
import { fetchMarkers } from "../quantized/markers.ts";
import { checkedCatalog, checkedSelection, sealsOf } from "./checked_model.ts";
import { type Algorithm, checkTrust, hexOf, type Signer, TRUST_OPTIONS } from "./trust.ts";

/** Whom a page trusts. One of the two must be given, so that a forgotten key never passes. */
export interface PageTrust {
  /** The public key: the text of its PEM file, as a string or as bytes, or a `CryptoKey` that may verify. */
  readonly key?: string | Uint8Array | CryptoKey;
  /** Checksums alone, which show damage but say nothing of origin. */
  readonly checksums?: boolean;
}

const ALGORITHMS = {
  "ecdsa-p256": { name: "ECDSA", namedCurve: "P-256", hash: "SHA-256" },
  ed25519: { name: "Ed25519", namedCurve: undefined },
} as const satisfies Record<Algorithm, object>;
const BEGIN = "-----BEGIN PUBLIC KEY-----";
const END = "-----END PUBLIC KEY-----";

/**
 * Checks the headers, and gives a model that checks every byte before it delivers it, through WebCrypto. Only the chunks
 * that hold those bytes are read. Throws `integrity`.
 *
 * ```ts
 * import { openBlob } from "@tensorfile/tensorfile/browser";
 * import { readFileSync } from "node:fs";
 *
 * const blob = new Blob([readFileSync("signed.safetensors")]);
 * const model = await verified(await openBlob(blob), { key: readFileSync("release.pub", "utf8") });
 * const tensors = await model.read({ names: ["ln_f.bias"] });
 * ```
 */
export async function verified(model: ModelSource, trust: PageTrust): Promise<ModelSource> {
  checkOptions("verified()", trust ?? {}, TRUST_OPTIONS);
  checkTrust(trust ?? {});
  if (!crypto.subtle) {
    const message = "Cannot verify: browsers give WebCrypto only to pages on https: or localhost. Serve it from there.";
    throw new TensorfileError("unsupported-job", message);
  }
  const { catalog } = contentsOf(model);
  const signer = trust.key === undefined ? undefined : await signerOf(trust.key);
  const checked = checkedCatalog(catalog, await runAsync(sealsOf(catalog, { signer, digest })), digestChunks);
  await fetchMarkers(checked.files, groupingOf(checked).weights.values());
  return checkedSelection(model, checked);
}

async function digest(bytes: Uint8Array): Promise<Uint8Array> {
  // WebCrypto refuses shared memory.
  const plain = bytes.buffer instanceof ArrayBuffer ? bytes as Uint8Array<ArrayBuffer> : new Uint8Array(bytes);
  return new Uint8Array(await crypto.subtle.digest("SHA-256", plain));
}

async function digestChunks(bytes: Uint8Array, chunkBytes: number): Promise<Uint8Array> {
  const count = Math.ceil(bytes.length / chunkBytes);
  const digests = new Uint8Array(DIGEST_BYTES * count);
  await settleAll(Array.from({ length: count }, async (_, i) => {
    digests.set(await digest(bytes.subarray(i * chunkBytes, (i + 1) * chunkBytes)), i * DIGEST_BYTES);
  }));
  return digests;
}

async function signerOf(given: NonNullable<PageTrust["key"]>): Promise<Signer> {
  const key = given instanceof CryptoKey ? given : await importKey(given).catch(() => undefined);
  const { name, namedCurve } = (key?.algorithm ?? {}) as { name?: string; namedCurve?: string };
  const [algorithm, parameters] =
    Object.entries(ALGORITHMS).find(([, known]) => known.name === name && known.namedCurve === namedCurve) ?? [];
  if (!parameters || !key?.usages.includes("verify")) {
    throw new UsageError("The key must be a public Ed25519 or ECDSA P-256 key, as PEM text or as a CryptoKey.");
  }
  return {
    fingerprint: key.extractable ? await fingerprintOf(key) : undefined,
    algorithm: () => algorithm as Algorithm,
    hasSigned: (message, signature) => crypto.subtle.verify(parameters, key, signature, message).catch(() => false),
  };
}

async function importKey(pem: string | Uint8Array): Promise<CryptoKey> {
  const text = typeof pem === "string" ? pem : new TextDecoder().decode(pem);
  const bytes = latin1BytesOf(atob(text.split(BEGIN)[1].split(END)[0]));
  return await Promise.any(
    Object.values(ALGORITHMS).map((algorithm) => crypto.subtle.importKey("spki", bytes, algorithm, true, ["verify"])),
  );
}

/** The SHA-256 of the key's PEM text, as OpenSSL writes that. */
async function fingerprintOf(key: CryptoKey): Promise<string> {
  const lines = btoa(latin1TextOf(new Uint8Array(await crypto.subtle.exportKey("spki", key)))).match(/.{1,64}/g)!;
  return hexOf(await digest(latin1BytesOf([BEGIN, ...lines, END, ""].join("\n"))));
}

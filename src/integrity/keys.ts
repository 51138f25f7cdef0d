import { Buffer } from "node:buffer";
import {
  createHash,
  createPrivateKey,
  createPublicKey,
  generateKeyPairSync,
  KeyObject,
  sign,
  verify,
} from "node:crypto";
import { closeSync, fsyncSync, openSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { TensorfileError, UsageError } from "../format/errors.ts";
import type { Metadata } from "../format/header_scanner.ts";
import { quote } from "../format/text.ts";
import { exists, systemError } from "../io/files/system_error.ts";
import { isSigned, SEAL_PREFIX } from "../write/stale.ts";
import { type Algorithm, checkTrust, type Cryptography, type Signer } from "./trust.ts";

/** The text of a PEM file, as a string or as bytes, or a key of `node:crypto`. */
export type Key = string | Uint8Array | KeyObject;
/** Whom to trust. One of the two must be given, so that a forgotten key never passes. */
export interface Trust {
  /** A private key to sign with, or the public key to verify with. No key from a file is ever trusted. */
  readonly key?: Key;
  /** Checksums alone, which show damage but say nothing of origin. */
  readonly checksums?: boolean;
}

/** Two keys as PEM text that OpenSSL reads: PKCS #8 and SubjectPublicKeyInfo. */
export interface KeyPair {
  /** For `sign`. Keep it secret. */
  readonly privateKey: string;
  /** For `verify`. */
  readonly publicKey: string;
}

/** The size of each curve, by both of its names. */
const CURVE_BITS: ReadonlyMap<unknown, number> = new Map(
  Object.entries({ "prime256v1": 256, "P-256": 256, "secp384r1": 384, "P-384": 384, "secp521r1": 521, "P-521": 521 }),
);

/** Makes a pair of keys. The default algorithm is the one that `model-signing` can use too. */
export function generateKeys(algorithm: Algorithm = "ecdsa-p256"): KeyPair {
  if (algorithm !== "ed25519" && algorithm !== "ecdsa-p256") {
    throw new UsageError(`Unknown algorithm ${quote(String(algorithm))}: use ecdsa-p256 or ed25519.`);
  }
  const { privateKey, publicKey } = algorithm === "ed25519"
    ? generateKeyPairSync("ed25519")
    : generateKeyPairSync("ec", { namedCurve: "P-256" });
  return { privateKey: String(privateKey.export({ type: "pkcs8", format: "pem" })), publicKey: pemOf(publicKey) };
}

/** Writes `NAME.key`, which only its owner can read, and `NAME.pub`. It never replaces a key, and returns the paths. */
export function saveKeys(name: string, { privateKey, publicKey }: KeyPair): [privatePath: string, publicPath: string] {
  const paths: [string, string] = [`${name}.key`, `${name}.pub`];
  const taken = paths.find((path) => exists(path));
  if (taken !== undefined) {
    throw new TensorfileError(
      "output-exists",
      `Cannot write ${quote(taken)}: it exists, and a key is never replaced. Choose another name, or remove it first.`,
      { path: taken },
    );
  }
  const created: string[] = [];
  for (const [i, path] of paths.entries()) {
    try {
      const fd = openSync(path, "wx", i === 0 ? 0o600 : 0o644);
      created.push(path);
      try {
        writeFileSync(fd, i === 0 ? privateKey : publicKey);
        fsyncSync(fd);
      } finally {
        closeSync(fd);
      }
    } catch (error) {
      for (const half of created) rmSync(half);
      throw systemError("write", path, error);
    }
  }
  return paths;
}

/** Reads a PEM file for the `key` option. */
export function readKey(path: string): Uint8Array {
  try {
    return readFileSync(path);
  } catch (error) {
    throw systemError("read the key", path, error);
  }
}

/** The key of `trust`, or `undefined` for checksums alone. */
export function keyOf({ key, checksums }: Trust, kind: "private" | "public"): KeyObject | undefined {
  checkTrust({ key, checksums });
  if (key === undefined || (key instanceof KeyObject && key.type === kind)) return key;
  try {
    const pem = key instanceof Uint8Array ? Buffer.from(key) : key;
    return kind === "private" ? createPrivateKey(pem as string) : createPublicKey(pem);
  } catch {
    // The cause could quote the key.
    throw new UsageError(`The key must be the text of a ${kind} key in PEM form, without a passphrase.`);
  }
}

/** The size of the curve of an ECDSA key. */
export function curveBitsOf(key: KeyObject): number | undefined {
  return CURVE_BITS.get(key.asymmetricKeyDetails?.namedCurve);
}

/** The algorithm that `key` signs a file with. */
export function algorithmOf(key: KeyObject): Algorithm {
  if (key.asymmetricKeyType === "ed25519") return "ed25519";
  if (curveBitsOf(key) === 256) return "ecdsa-p256";
  throw new UsageError("A signature inside a file needs an Ed25519 or an ECDSA P-256 key.");
}

/** The SHA-256 of the public key's PEM text, which is also how OpenSSF Model Signing names a key. */
export function fingerprintOf(key: KeyObject): string {
  return createHash("sha256").update(pemOf(key.type === "public" ? key : createPublicKey(key))).digest("hex");
}

/** Whether a file says that `key` has signed it. That is only a claim. */
export function namesKey(metadata: Metadata, key: KeyObject): boolean {
  return isSigned(metadata) && metadata[`${SEAL_PREFIX}key`] === fingerprintOf(key);
}

/** `node:crypto`, which answers at once, with `key` as the trusted one. */
export function nodeCryptography(key: KeyObject | undefined): Cryptography {
  const signer: Signer | undefined = key && {
    fingerprint: fingerprintOf(key),
    algorithm: () => algorithmOf(key),
    hasSigned(message, signature) {
      try {
        return verify(hashFor(key), message, rawSigning(key), signature);
      } catch {
        // Deno throws on a number that is outside the curve's range.
        return false;
      }
    },
  };
  return { signer, digest: (bytes) => createHash("sha256").update(bytes).digest() };
}

/** The signature of `message` as a seal holds it. */
export function signatureOf(message: Uint8Array, key: KeyObject): Uint8Array {
  return sign(hashFor(key), message, rawSigning(key));
}

function hashFor(key: KeyObject): string | null {
  return algorithmOf(key) === "ed25519" ? null : "sha256";
}

function rawSigning(key: KeyObject): { key: KeyObject; dsaEncoding: "ieee-p1363" } {
  return { key, dsaEncoding: "ieee-p1363" };
}

function pemOf(publicKey: KeyObject): string {
  return String(publicKey.export({ type: "spki", format: "pem" }));
}

// OpenSSF Model Signing: a Sigstore bundle, with a DSSE envelope around an in-toto statement that lists digests.
import { Buffer } from "node:buffer";
import { createHash, type KeyObject, sign, verify } from "node:crypto";
import { UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";
import { curveBitsOf, fingerprintOf } from "./keys.ts";
import { checkHint, refusal } from "./trust.ts";

const MEDIA_TYPE = "application/vnd.dev.sigstore.bundle.v0.3+json";
const PAYLOAD_TYPE = "application/vnd.in-toto+json";
const STATEMENT_TYPE = "https://in-toto.io/Statement/v1";
const PREDICATE_TYPE = "https://model_signing/signature/v1.0";
/** `model-signing` 1.1.1 adds the size of a shard. */
const SHA256 = /^sha256(-sharded-\d+)?$/;

/** What a bundle says of a model. */
export interface Manifest {
  /** A SHA-256 in hexadecimal for each file, or for each `file:start:end`. */
  readonly digests: ReadonlyMap<string, string>;
  /** Set if files are hashed in pieces of this size. */
  readonly shardBytes?: number;
  readonly ignoredPaths: readonly string[];
  /** The name of the folder or the file that was signed. */
  readonly subject?: string;
}

/** Each curve goes with the SHA-2 of its own strength. Ed25519 has its hash built in. */
export function hashOfKey(key: KeyObject): string | null {
  if (key.asymmetricKeyType === "ed25519") return null;
  const bits = curveBitsOf(key);
  if (bits === undefined) {
    throw new UsageError("A detached signature needs an Ed25519 key, or ECDSA: P-256, P-384 or P-521.");
  }
  return `sha${Math.min(bits, 512)}`;
}

/** The text of a signed bundle. */
export function encodeBundle(manifest: Manifest, key: KeyObject, about: { name: string; hasLinks: boolean }): string {
  const { digests, ignoredPaths } = manifest;
  const payload = Buffer.from(JSON.stringify({
    _type: STATEMENT_TYPE,
    subject: [{ name: about.name, digest: { sha256: rootOf(digests.values()) } }],
    predicateType: PREDICATE_TYPE,
    predicate: {
      serialization: {
        method: "files",
        hash_type: "sha256",
        allow_symlinks: about.hasLinks,
        ignore_paths: ignoredPaths,
      },
      resources: Array.from(digests, ([name, digest]) => ({ name, algorithm: "sha256", digest })),
    },
  }));
  return JSON.stringify({
    mediaType: MEDIA_TYPE,
    verificationMaterial: { publicKey: { hint: fingerprintOf(key) }, tlogEntries: [] },
    dsseEnvelope: {
      payload: payload.toString("base64"),
      payloadType: PAYLOAD_TYPE,
      signatures: [{ sig: sign(hashOfKey(key), envelopeOf(payload), key).toString("base64"), keyid: "" }],
    },
  });
}

/** Checks a bundle's signature, and only then reads what it says. Throws a `Fault`. */
export function decodeBundle(bytes: Uint8Array, key: KeyObject): Manifest {
  const bundle = parse(bytes);
  const hash = hashOfKey(key);
  const envelope = at(bundle, "dsseEnvelope");
  if (at(bundle, "mediaType") !== MEDIA_TYPE || at(envelope, "payloadType") !== PAYLOAD_TYPE) throw malformed();
  const hint = at(bundle, "verificationMaterial", "publicKey", "hint");
  if (hint) checkHint(text(hint), fingerprintOf(key));
  const payload = Buffer.from(text(at(envelope, "payload")), "base64");
  const isGood = (signature: unknown): boolean => {
    try {
      return verify(hash, envelopeOf(payload), key, Buffer.from(text(at(signature, "sig")), "base64"));
    } catch {
      // Deno throws on a signature that is not DER.
      return false;
    }
  };
  if (!list(at(envelope, "signatures")).some(isGood)) {
    throw refusal("its detached signature was not made with your key");
  }
  return manifestOf(parse(payload));
}

function manifestOf(statement: unknown): Manifest {
  if (at(statement, "_type") !== STATEMENT_TYPE || at(statement, "predicateType") !== PREDICATE_TYPE) throw malformed();
  const settings = at(statement, "predicate", "serialization");
  const digests = new Map<string, string>();
  for (const resource of list(at(statement, "predicate", "resources"))) {
    const [name, algorithm, digest] = ["name", "algorithm", "digest"].map((field) => text(at(resource, field)));
    if (!SHA256.test(algorithm)) {
      throw refusal(`its detached signature uses ${quote(algorithm)}, and only SHA-256 is read`);
    }
    if (digests.has(name) || !/^[0-9a-f]{64}$/.test(digest)) throw malformed();
    digests.set(name, digest);
  }
  const subjects = list(at(statement, "subject"));
  const method = at(settings, "method");
  const shardBytes = method === "shards" ? Number(at(settings, "shard_size")) : undefined;
  const isKnown = method === "files" || (Number.isSafeInteger(shardBytes) && shardBytes! > 0);
  if (!isKnown || subjects.length !== 1 || at(subjects[0], "digest", "sha256") !== rootOf(digests.values())) {
    throw malformed();
  }
  const subject = at(subjects[0], "name");
  return {
    digests,
    shardBytes,
    subject: typeof subject === "string" ? subject : undefined,
    ignoredPaths: list(at(settings, "ignore_paths") ?? []).map(text),
  };
}

/** DSSE's pre-authentication encoding, which is what is signed. */
function envelopeOf(payload: Uint8Array): Uint8Array {
  return Buffer.concat([Buffer.from(`DSSEv1 ${PAYLOAD_TYPE.length} ${PAYLOAD_TYPE} ${payload.length} `), payload]);
}

function rootOf(digests: Iterable<string>): string {
  return createHash("sha256").update(Buffer.from([...digests].join(""), "hex")).digest("hex");
}

function parse(bytes: Uint8Array): unknown {
  try {
    return JSON.parse(new TextDecoder().decode(bytes));
  } catch {
    throw malformed();
  }
}

function at(value: unknown, ...path: string[]): unknown {
  return path.reduce((inner, key) => (inner as Record<string, unknown> | null | undefined)?.[key], value);
}

function text(value: unknown): string {
  if (typeof value !== "string") throw malformed();
  return value;
}

function list(value: unknown): unknown[] {
  if (!Array.isArray(value)) throw malformed();
  return value;
}

function malformed(): Error {
  return refusal("its detached signature is not a bundle of OpenSSF Model Signing 1.0");
}

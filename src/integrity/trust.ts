// What checking a seal needs of cryptography. `node:crypto` gives it at once, and WebCrypto later.
import type { Awaitable } from "../engine/steps.ts";
import { Fault, UsageError } from "../format/errors.ts";
import { quote } from "../format/text.ts";

/** What a signature inside a file can be made with. */
export type Algorithm = "ecdsa-p256" | "ed25519";

/** The public key that is trusted. */
export interface Signer {
  /** Absent if the key cannot be exported. */
  readonly fingerprint: string | undefined;
  algorithm(): Algorithm;
  hasSigned(message: Uint8Array<ArrayBuffer>, signature: Uint8Array<ArrayBuffer>): Awaitable<boolean>;
}

/** Without a signer, only checksums are checked. */
export interface Cryptography {
  readonly signer: Signer | undefined;
  /** SHA-256. */
  digest(bytes: Uint8Array): Awaitable<Uint8Array>;
}

/** The options that say whom to trust. */
export const TRUST_OPTIONS = { key: true, checksums: true } as const;

/** Throws unless just one of them is given, so that a forgotten key never passes. */
export function checkTrust({ key, checksums }: { key?: unknown; checksums?: boolean }): void {
  if ((key === undefined) === (checksums === true)) return;
  throw new UsageError(`Give either a key, or checksums for integrity without origin${checksums ? ", not both" : ""}.`);
}

/** Throws a `Fault` if a signature says that it was made with another key than the `trusted` one. */
export function checkHint(hint: string, trusted: string): void {
  if (hint === trusted) return;
  throw refusal(
    `it says that it was signed with the key ${quote(hint.slice(0, 16))}, and yours is ${quote(trusted.slice(0, 16))}`,
  );
}

/** The fault for a file that cannot be trusted. */
export function refusal(reason: string): Fault {
  return new Fault("integrity", `${reason}.`);
}

/** A digest in lower-case hexadecimal. */
export function hexOf(digest: Uint8Array): string {
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

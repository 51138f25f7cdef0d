/**
 * Signs a model, and verifies it before and while it loads. Only a key that you supply is trusted.
 *
 * ```ts
 * import { open } from "@tensorfile/tensorfile";
 * import { generateKeys, sign, verified } from "@tensorfile/tensorfile/integrity";
 *
 * const { privateKey, publicKey } = generateKeys();
 * await sign("trial.safetensors", open("gpt2"), { key: privateKey });
 * using model = verified(open("trial.safetensors"), { key: publicKey });
 * const embeddings = model.get("wte.weight"); // a copy, checked as it is read
 * ```
 *
 * @module
 */
export { type Detached, type DetachedOptions, signDetached } from "./detached.ts";
export { type FileHashes, hashes } from "./hashes.ts";
export { generateKeys, type Key, type KeyPair, readKey, saveKeys, type Trust } from "./keys.ts";
export { sign, type SignOptions } from "./sign.ts";
export type { Algorithm } from "./trust.ts";
export { verified } from "./verified.ts";
export { type Verification, verify, type VerifyOptions } from "./verify.ts";
export { verifyDetached, verifyFiles, type VerifyFilesOptions } from "./verify_files.ts";

/**
 * Reads just the bytes that you need from the Hub, object stores, web servers, blobs and streams. It runs in browsers too.
 *
 * ```ts
 * import { openRemote } from "@tensorfile/tensorfile/remote";
 *
 * const model = await openRemote("hf://openai-community/gpt2");
 * const share = await model.read({ split: { rank: 1, worldSize: 4, axis: 0 }, dtype: "BF16" });
 * ```
 *
 * @module
 */
export { openBlob } from "./open/blob.ts";
export type { ClientOptions } from "./io/web/client.ts";
export type { Wait, Waiting } from "./io/web/failures.ts";
export { openRemote, type RemoteOptions } from "./open/remote.ts";
export type { SiteOptions } from "./io/web/site.ts";
export { readStream, type StreamedModel } from "./open/stream.ts";

import type { Place } from "./place.ts";
import { RemoteFile } from "./remote_file.ts";

const FIRST_BYTES = 2 ** 22;

/** All of a file, or `undefined` if it is longer than `maxBytes`. */
export async function readSmallFile(
  place: Place,
  path: string,
  { maxBytes, signal }: { maxBytes: number; signal?: AbortSignal },
): Promise<Uint8Array | undefined> {
  const file = new RemoteFile(place, path, signal);
  try {
    for (
      let wanted = FIRST_BYTES;;
      wanted = Math.min(file.byteLength === Infinity ? 4 * wanted : Infinity, maxBytes + 1)
    ) {
      const bytes = await file.start(wanted);
      if (bytes.length > maxBytes || (file.byteLength > maxBytes && file.byteLength < Infinity)) return undefined;
      if (bytes.length === file.byteLength) return bytes;
    }
  } finally {
    file.finishOpening();
  }
}

import type { RemoteFile } from "./remote_file.ts";

/** Nearly every small file comes whole with a first request of this size. */
export const SMALL_FILE_BYTES = 2 ** 22;

/** All of a file, or `undefined` if it is longer than `maxBytes`. */
export async function readSmallFile(file: RemoteFile, maxBytes: number): Promise<Uint8Array | undefined> {
  try {
    for (
      let wanted = SMALL_FILE_BYTES;;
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

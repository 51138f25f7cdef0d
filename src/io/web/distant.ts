// Sources that must be waited for.
import type { Candidate } from "../../format/header_reader.ts";

/** Something whose start must be waited for. */
export interface Distant {
  /** Infinite while it is not known. */
  readonly byteLength: number;
  /** Its first bytes: fewer than `byteLength` only if it has no more. */
  start(byteLength: number): Promise<Uint8Array>;
}

/** Stops a reader that has asked for bytes that are not here yet. */
class NotFetched extends Error {
  readonly end: number;

  constructor(end: number) {
    super();
    this.end = end;
  }
}

/** Runs a synchronous reader on the first `firstBytes` of `file`, and again each time that it asks for more. */
export async function readDistant<T>(file: Distant, firstBytes: number, read: (file: Candidate) => T): Promise<T> {
  for (let wanted = firstBytes;;) {
    const bytes = await file.start(wanted);
    const start = (end: number): Uint8Array => {
      if (end > bytes.length) throw new NotFetched(end);
      return bytes.subarray(0, end);
    };
    try {
      return read({ byteLength: bytes.length < wanted ? bytes.length : file.byteLength, start });
    } catch (error) {
      if (!(error instanceof NotFetched)) throw error;
      wanted = error.end;
    }
  }
}

/** For the synchronous reads that a distant source does not have. */
export function cannotWait(): never {
  throw new TypeError("A remote model cannot be read synchronously. Use read(), or save().");
}

// A hashing thread. `deno task generate` bundles it into hash_worker_source.ts.
import { type FileRange, tryRead } from "../../ffi/file_io.ts";
import { borrow, canLend, type Loan } from "../../ffi/loan.ts";
import { DIGEST_BYTES, Hasher, type HashWork } from "./hasher.ts";

/** Work with its bytes: lent or left in their file where there is FFI, and else copied. */
export interface HashRequest {
  readonly work: HashWork;
  readonly bytes: Uint8Array | Loan | FileRange;
}

const hasher = new Hasher();
const scope = globalThis as unknown as {
  onmessage: (event: { data: HashRequest }) => void;
  postMessage(message: Uint8Array | undefined): void;
};

/** Small enough to be hashed while it is still in the core's own cache. */
const buffer = new Uint8Array(2 ** 17);

function digestFile({ fd, byteOffset, byteLength }: FileRange, chunkBytes: number): Uint8Array | undefined {
  const digests = new Uint8Array(DIGEST_BYTES * Math.ceil(byteLength / chunkBytes));
  for (let done = 0; done < byteLength;) {
    const index = Math.floor(done / chunkBytes), left = Math.min((index + 1) * chunkBytes, byteLength) - done;
    const bytes = left < buffer.length ? buffer.subarray(0, left) : buffer;
    if (!canLend() || !tryRead(fd, bytes, byteOffset + done)) {
      hasher.run({ stream: -1, isEnd: true }, bytes);
      return undefined;
    }
    digests.set(hasher.run({ stream: -1, isEnd: bytes.length === left }, bytes), index * DIGEST_BYTES);
    done += bytes.length;
  }
  return digests;
}

scope.onmessage = ({ data: { work, bytes } }) => {
  if ("fd" in bytes) scope.postMessage("chunkBytes" in work ? digestFile(bytes, work.chunkBytes) : undefined);
  else scope.postMessage(hasher.run(work, "address" in bytes ? borrow(bytes) : bytes));
};
scope.postMessage(undefined);

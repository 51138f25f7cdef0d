import { Fault } from "./errors.ts";
import { quote } from "./text.ts";

/** How much of a file's start `nameWrongFile` looks at. */
export const SNIFF_BYTES = 1024;

const CHECKPOINT = "a PyTorch checkpoint (a pickle). Use `tensorfile convert` to make a safetensors file of it";
const NUMPY = "NumPy data. Use `tensorfile convert` to make a safetensors file of it";
const archive = (kind: string): string => `${kind} archive. Unpack it first`;

/** ONNX has no signature. Its writers start with the version of the format, 3 or more, and then with a text or the graph. */
// deno-lint-ignore no-control-regex
export const ONNX_START: RegExp = /^\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]/;

/** Signatures, with one character per byte. */
const SIGNATURES: readonly (readonly [prefix: string, what: string])[] = [
  ["GGUF", "a GGUF model. Use `tensorfile inspect` to list it, or download the safetensors version"],
  ["\x93NUMPY", NUMPY],
  ["\x89HDF", "an HDF5 file. Download the safetensors version of the model"],
  ["\x80\x02", CHECKPOINT],
  ["\x80\x03", CHECKPOINT],
  ["\x80\x04", CHECKPOINT],
  ["\x80\x05", CHECKPOINT],
  ["\x1f\x8b", archive("a gzip")],
  ["\x28\xb5\x2f\xfd", archive("a Zstandard")],
  ["\xfd7zXZ", archive("an xz")],
  ["BZh", archive("a bzip2")],
  ["7z\xbc\xaf", archive("a 7-Zip")],
  ["Rar!", archive("a RAR")],
];

/**
 * Says what a file is instead, from its first bytes. Returns `undefined` if it looks like a damaged safetensors file.
 * Ask only after the file has failed: a valid header's length can spell any short signature.
 */
export function nameWrongFile(start: Uint8Array): Fault | undefined {
  const head = String.fromCharCode(...start.subarray(0, SNIFF_BYTES));
  const hasLength = head.startsWith("\0\0\0\0", 4);
  const hasBrace = /^[ \t\r\n]*\{/.test(head.slice(8));
  if (hasLength && hasBrace) return undefined;
  const what = identify(head, hasLength) ??
    (hasLength || hasBrace || head.length <= 8 ? undefined : "of an unknown kind: it does not start with a header");
  return what === undefined ? undefined : new Fault("not-safetensors", `it is not a safetensors file: it is ${what}.`);
}

function identify(head: string, hasLength: boolean): string | undefined {
  if (head === "") return "empty. Download it again";
  if (head === "\0".repeat(head.length) && head.length >= 8) {
    return `all zeros in its first ${head.length} bytes, as after an unfinished download. Download it again`;
  }
  if (head.startsWith("PK\x03\x04") || head.startsWith("PK\x05\x06")) {
    if (/data\.pkl|\/(byteorder|version|\.format_version|data\/\d)/.test(head)) return CHECKPOINT;
    return head.includes(".npy") ? NUMPY : archive("a zip");
  }
  if (head.startsWith("ustar", 257)) return head.includes("sys_info") ? CHECKPOINT : archive("a tar");
  if (ONNX_START.test(head) && !hasLength) {
    return "an ONNX model. Use `tensorfile convert` to make a safetensors file of it";
  }
  const signature = SIGNATURES.find(([prefix]) => head.startsWith(prefix));
  // A file cut off just after its length field has nothing else to go by.
  if (signature) return hasLength && head.length === 8 ? undefined : signature[1];
  return /^[\t\n\r -\xff]{4,}$|^(\{\}|\[\])\s*$/.test(head)
    ? identifyText(head.replace(/^(\xef\xbb\xbf)?\s*/, ""))
    : undefined;
}

function identifyText(text: string): string | undefined {
  if (text.startsWith("version https://git-lfs")) {
    const size = /^size (\d+)/m.exec(text)?.[1] ?? "an unknown number of";
    return `a Git LFS pointer to a file of ${size} bytes. Run \`git lfs pull\` to fetch the weights`;
  }
  if (text.startsWith("<")) {
    return "a web page (HTML or XML), perhaps a login or error page. Check the download's address";
  }
  if (/^[{[]/.test(text)) return "JSON, perhaps a configuration or a server's error. Check the path or the download";
  return /^[\s -~]*$/.test(text) ? `text that starts with ${quote(text.slice(0, 40))}. Check the download` : undefined;
}

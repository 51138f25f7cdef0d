// Cutting a long header into entries with kernels/header.ts, one window at a time.
import { HEADER_KERNEL } from "../generated/header_kernel.ts";
import type { Columns, Form, MatchedEntries } from "./entries.ts";
import { CLOSE_OBJECT, decode } from "./json_scanner.ts";
import { hashedNames } from "./names.ts";
import { compile, instantiate } from "./wasm.ts";

type LayoutConstant = "WINDOW" | "WINDOW_BYTES" | "OFFSETS" | "HASHES" | "FORM_IDS" | "FORMS" | "NAMES";

interface Kernel
  extends Record<LayoutConstant | "position" | "namesLength" | "formsLength", { readonly value: number }> {
  scan(length: number, firstForm: number, secret: bigint): number;
  hashOf(start: number, end: number, secret: bigint): number;
}

const SHORTEST_ENTRY = '"":{"dtype":"U8","shape":[],"data_offsets":[0,1]}'.length;
const STOPS = [0, CLOSE_OBJECT];
const MEMORY_PAGES = 9;

/** All use of it is synchronous, so one is enough. */
let made: { exports: Kernel; memory: WebAssembly.Memory } | undefined;

/** The entries of the usual kind that `rest` starts with. `formOf` checks what each has beside its name and its offsets. */
export function matchLongHeader(
  rest: Uint8Array,
  formOf: (text: string) => Form | undefined,
): MatchedEntries | undefined {
  try {
    made ??= instantiate<Kernel>(compile(HEADER_KERNEL), MEMORY_PAGES);
  } catch {
    // A page may forbid wasm, and `ulimit -v` may leave it no room.
    return undefined;
  }
  const { exports: kernel, memory: { buffer } } = made;
  const heap = new Uint8Array(buffer);
  const window = new Uint8Array(buffer, kernel.WINDOW.value, kernel.WINDOW_BYTES.value);
  const secret = BigInt(Math.floor(Math.random() * 2 ** 53)) << 11n | 1n;
  // Memory for this many costs nothing until it is used.
  const capacity = Math.ceil(rest.length / SHORTEST_ENTRY);
  const text = new Uint8Array(rest.length);
  const forms: Form[] = [];
  const offsets = new Float64Array(2 * capacity);
  const hashes = new Int32Array(capacity);
  const formIds = new Int32Array(capacity);
  let at = 0;
  let rows = 0;
  let textLength = 0;
  for (;;) {
    const part = rest.subarray(at, at + window.length);
    window.set(part);
    heap.set(STOPS, window.byteOffset + part.length);
    const count = kernel.scan(part.length, forms.length, secret);
    const found = decode(new Uint8Array(buffer, kernel.FORMS.value, kernel.formsLength.value)).split("}").slice(0, -1)
      .map(formOf);
    if (count === 0 || !found.every((form) => form !== undefined)) break;
    forms.push(...found);
    offsets.set(new Float64Array(buffer, kernel.OFFSETS.value, 2 * count), 2 * rows);
    hashes.set(new Int32Array(buffer, kernel.HASHES.value, count), rows);
    formIds.set(new Int32Array(buffer, kernel.FORM_IDS.value, count), rows);
    text.set(new Uint8Array(buffer, kernel.NAMES.value, kernel.namesLength.value), textLength);
    textLength += kernel.namesLength.value;
    rows += count;
    at += kernel.position.value - window.byteOffset;
  }
  if (rows === 0) return undefined;

  const list = decode(text.subarray(0, textLength)).split('"', rows);
  const names = hashedNames(list, hashes, hasher(kernel, window, secret));
  return { list, names, formAt: lookUp(forms, formIds), offsets, byteLength: at };
}

// These closures are made outside `matchLongHeader`, where they would capture the header's bytes and keep them alive.
function lookUp(forms: readonly Form[], ids: Int32Array): Columns["formAt"] {
  return (row) => forms[ids[row]];
}

function hasher({ hashOf }: Kernel, window: Uint8Array, secret: bigint): (name: string) => number {
  const encoder = new TextEncoder();
  const start = window.byteOffset;
  return (name) => hashOf(start, start + encoder.encodeInto(name, window).written, secret);
}

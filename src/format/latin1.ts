// Text with one character per byte. `TextDecoder` takes the label "latin1" for Windows-1252, which differs.

/** The arguments of one call are bounded. */
const STEP_BYTES = 2 ** 13;

/** `bytes` as such text. */
export function latin1TextOf(bytes: Uint8Array): string {
  let text = "";
  for (let at = 0; at < bytes.length; at += STEP_BYTES) {
    text += Reflect.apply(String.fromCharCode, null, bytes.subarray(at, at + STEP_BYTES));
  }
  return text;
}

/** The bytes of such text, at the start of `target`, which is returned. */
export function latin1BytesOf(
  text: string,
  target: Uint8Array<ArrayBuffer> = new Uint8Array(text.length),
): Uint8Array<ArrayBuffer> {
  for (let i = 0; i < text.length; i++) target[i] = text.charCodeAt(i);
  return target;
}

// Binary files that come with models and hold neither weights nor code.

import { bytesOf, type Extent, headOf } from "../../formats/extent.ts";

/** Media files, by their extension and their first bytes. Both must match. */
const MEDIA: readonly (readonly [what: string, ending: RegExp, start: RegExp])[] = [
  ["a picture", /\.(?:png|jpe?g|gif|webp)$/i, /^(?:\x89PNG|\xff\xd8\xff|GIF8|RIFF)/],
  ["a recording", /\.(?:wav|flac|mp3|ogg|mp4)$/i, /^(?:RIFF|fLaC|ID3|\xff[\xe0-\xff]|OggS|[^]{4}ftyp)/],
  ["a PDF document", /\.pdf$/i, /^%PDF-/],
];
const MAX_TOKENIZER_BYTES = 2 ** 26;
/**
 * The protobuf tags of SentencePiece's `ModelProto`: field 1 has the pieces, and 2 to 5 settings. All are
 * length-delimited.
 */
const PIECE_TAG = 0x0a;
const PROTO_TAGS = [PIECE_TAG, 0x12, 0x1a, 0x22, 0x2a];

/** Describes a file if it is a SentencePiece model, a TensorBoard log or a media file. */
export function plainFileOf(name: string, file: Extent): string | undefined {
  const head = headOf(file, 64);
  if (/\.(?:model|spm)(?:\.v\w+)?$/i.test(name) && isSentencePiece(file)) return "a SentencePiece model";
  // A TFRecord starts with a length and a checksum. The first record of a log is an event with the version
  // `brain.Event`.
  // deno-lint-ignore no-control-regex
  if (name.includes("tfevents") && /^[^]{2}\0{6}[^]{4}\t[^]{8}\x1a[^]brain\.Event/.test(head)) {
    return "a TensorBoard log";
  }
  return MEDIA.find(([, ending, start]) => ending.test(name) && start.test(head))?.[0];
}

function isSentencePiece(file: Extent): boolean {
  if (file.byteLength > MAX_TOKENIZER_BYTES) return false;
  const bytes = bytesOf(file);
  let at = 0;
  while (at < bytes.length && PROTO_TAGS.includes(bytes[at++])) {
    let length = 0;
    let scale = 1;
    do {
      length += bytes[at] % 0x80 * scale;
      scale *= 0x80;
    } while (bytes[at++] >= 0x80);
    at += length;
    if (at === bytes.length) return bytes[0] === PIECE_TAG;
  }
  return false;
}

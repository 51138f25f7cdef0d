// Reads tokenizer.model, which is SentencePiece's `ModelProto`.
import { Fault } from "../../../format/errors.ts";
import { Cursor, extentOf } from "../../../formats/extent.ts";
import { corrupt } from "../../../formats/faults.ts";
import { type Field, fieldsOf, numberOf, WIRE } from "../../../formats/onnx/protobuf.ts";
import { decodeText } from "./source.ts";
import { TOKEN_TYPE, Vocabulary } from "./vocabulary.ts";

export const TOKENIZER_MODEL = "tokenizer.model";

export interface SentencePieceModel {
  readonly vocabulary: Vocabulary;
  /** What the model does that llama.cpp does not, as words that follow "it". */
  readonly obstacle: string | undefined;
  readonly hasSpacePrefix: boolean;
}

/** The numbers of the fields of each message. */
const MODEL = { piece: 1, trainer: 2, normalizer: 3 };
const PIECE = { text: 1, score: 2, type: 3 };
const TRAINER = { algorithm: 3, putsSpaceLast: 24 };
const NORMALIZER = { characterMap: 2, addsDummyPrefix: 3 };
const BPE = 2;
const PIECE_TAG = 8 * MODEL.piece + WIRE.delimited;
const TEXT_TAG = 8 * PIECE.text + WIRE.delimited;
const SCORE_TAG = 8 * PIECE.score + WIRE.fixed32;
const TYPE_TAG = 8 * PIECE.type + WIRE.varint;

/** `rows` is the number of rows of the embeddings. Throws a `Fault`. */
export function parseSentencePiece(bytes: Uint8Array, rows: number): SentencePieceModel {
  const cursor = new Cursor(extentOf(bytes));
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const vocabulary = new Vocabulary(rows);
  const trainer = new Map<number, number>();
  const normalizer = new Map<number, number>();

  const readPiece = (message: Field) => {
    const id = vocabulary.texts.length;
    let text: Field | undefined;
    let score = 0;
    let type: number = TOKEN_TYPE.normal;
    for (const field of fieldsOf(cursor, message)) {
      if (field.number === PIECE.text) text = ofKind(field, WIRE.delimited);
      if (field.number === PIECE.score) score = view.getFloat32(ofKind(field, WIRE.fixed32).start, true);
      if (field.number === PIECE.type) type = numberOf(cursor, ofKind(field, WIRE.varint));
    }
    if (!text || text.start === text.end) throw corrupt(`the piece ${id} has no text`);
    if (type < TOKEN_TYPE.normal || type > TOKEN_TYPE.byte) throw corrupt(`the piece ${id} has the type ${type}`);
    if (Number.isNaN(score)) throw corrupt(`the score of the piece ${id} is not a number`);
    vocabulary.texts.append(bytes, text.start, text.end);
    vocabulary.close(id, type, score);
  };
  /** Keeps the value of each number, and the length of any other field. */
  const readOptions = (message: Field, options: Map<number, number>) => {
    for (const field of fieldsOf(cursor, message)) {
      options.set(field.number, field.wireType === WIRE.varint ? numberOf(cursor, field) : field.end - field.start);
    }
  };

  try {
    let start = addUsualPieces(vocabulary, bytes, view, 0);
    while (start < bytes.length) {
      const [field] = fieldsOf(cursor, { start, end: bytes.length });
      if (field.number === MODEL.piece) readPiece(ofKind(field, WIRE.delimited));
      if (field.number === MODEL.trainer) readOptions(ofKind(field, WIRE.delimited), trainer);
      if (field.number === MODEL.normalizer) readOptions(ofKind(field, WIRE.delimited), normalizer);
      start = addUsualPieces(vocabulary, bytes, view, field.end);
    }
    if (vocabulary.texts.length === 0) throw corrupt("it has no pieces");
    // The settings follow the pieces, so a file without them has lost its end.
    if (trainer.size === 0) throw corrupt("it is cut off after a piece");
  } catch (error) {
    if (!(error instanceof Fault)) throw error;
    throw new Fault(error.code, `its ${TOKENIZER_MODEL} is not a SentencePiece model: ${error.message}`);
  }
  decodeText(TOKENIZER_MODEL, vocabulary.texts.bytes.subarray(0, vocabulary.texts.byteLength));
  const hasSpacePrefix = normalizer.get(NORMALIZER.addsDummyPrefix) !== 0;
  return { vocabulary, obstacle: obstacleOf(trainer, normalizer), hasSpacePrefix };
}

/**
 * Adds the pieces from `start` on that are a short text and a score, as nearly all are, and returns where they end.
 * The general reader makes objects for each field, which take Bun 80 MB for the largest vocabularies.
 */
function addUsualPieces(vocabulary: Vocabulary, bytes: Uint8Array, view: DataView, start: number): number {
  while (bytes[start] === PIECE_TAG && bytes[start + 1] < 0x80 && bytes[start + 2] === TEXT_TAG) {
    const end = start + 2 + bytes[start + 1];
    const textStart = start + 4;
    const textEnd = textStart + bytes[start + 3];
    const scoreEnd = textEnd + 5;
    const isMarkedNormal = scoreEnd + 2 === end && bytes[scoreEnd] === TYPE_TAG && bytes[end - 1] === TOKEN_TYPE.normal;
    if (end > bytes.length || textEnd === textStart || bytes[textEnd] !== SCORE_TAG) break;
    if (scoreEnd !== end && !isMarkedNormal) break;
    const score = view.getFloat32(textEnd + 1, true);
    if (Number.isNaN(score)) break;
    vocabulary.texts.append(bytes, textStart, textEnd);
    vocabulary.close(vocabulary.texts.length, TOKEN_TYPE.normal, score);
    start = end;
  }
  return start;
}

function ofKind(field: Field, wireType: number): Field {
  if (field.wireType === wireType) return field;
  throw corrupt(`the field ${field.number} at byte ${field.start} is of the wrong kind`);
}

function obstacleOf(trainer: Map<number, number>, normalizer: Map<number, number>): string | undefined {
  if (trainer.get(TRAINER.algorithm) !== BPE) return "splits text by another algorithm than BPE, such as Unigram";
  if (trainer.get(TRAINER.putsSpaceLast)) return "puts spaces at the ends of pieces";
  if (normalizer.get(NORMALIZER.characterMap)) return "normalizes characters";
  return undefined;
}

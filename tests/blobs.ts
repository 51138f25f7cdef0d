// A small file or folder of each format, for the tests that open them from blobs on every runtime and in a browser.
import { Buffer } from "node:buffer";
import {
  call,
  checkpoint,
  COUNTING,
  dict,
  global,
  int,
  npy,
  raw,
  storage,
  tensor,
  text,
  tuple,
  zip,
} from "./checkpoints.ts";
import { COLUMNS, dcpFiles, dtensorFiles, gguf, GGUF_PLAIN, GGUF_VALUES, u64, zeroFiles } from "./distributed.ts";

/** Longer than all that is read ahead, and of a length that no step of a CRC divides. */
const PADDING = raw(new Uint8Array(600_001).map((_, i) => i * i % 251));
const MATRIX = tensor([2, 3], [3, 1]);
const ARRAY = npy("<f4", [2, 3], COUNTING);
const FILLER = npy("|u1", [PADDING.length], PADDING);
const STATE = dict({ padding: tensor([PADDING.length], [1], { from: storage("1", "Byte") }), w: MATRIX });
const LEGACY = [
  "\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
  "M\xe9\x03",
  dict({}),
  dict({ w: MATRIX.replace(text("cuda:3") + int(0), text("cpu") + int(6)) }),
  `](${text("0")}e`,
];
const spelt = (type, shape, data) =>
  `${call("numpy.core.multiarray._reconstruct", global("numpy.ndarray"))}${
    tuple(
      tuple(...shape.map(int)),
      call("numpy.dtype", text(type)),
      "\x89",
      call("_codecs.encode", text(data), text("latin1")),
    )
  }b`;

/** The files of each, by their paths. Every one has `w`, a matrix of 2 by 3 that counts from 0. */
export const SAMPLES = Object.fromEntries(
  Object.entries({
    "a PyTorch zip": { "m.pt": checkpoint(STATE, { "data/1": PADDING }) },
    "a deflated PyTorch zip": { "m.pt": checkpoint(STATE, { "data/1": PADDING }, { deflate: true }) },
    "a legacy checkpoint": { "m.pt": `${LEGACY.map((value) => `\x80\x02${value}.`).join("")}${u64(6)}${COUNTING}` },
    "a pickle of arrays as text": {
      "m.pkl": `\x80\x02${
        dict({ padding: spelt("u1", [PADDING.length], PADDING), w: spelt("f4", [2, 3], COUNTING) })
      }.`,
    },
    "an npz": { "m.npz": zip({ "padding.npy": FILLER, "w.npy": ARRAY }) },
    "a compressed npz": { "m.npz": zip({ "padding.npy": FILLER, "w.npy": ARRAY }, { deflate: true }) },
    "GGUF": { "m.gguf": gguf(GGUF_VALUES, [["q", [2, 32], 8, `\0\x3c${PADDING.slice(0, 32)}`.repeat(2)], GGUF_PLAIN]) },
    "a sharded checkpoint": {
      "pytorch_model.bin.index.json": '{"weight_map": {"w": "a.bin", "b": "b.bin"}}',
      "a.bin": checkpoint(dict({ w: MATRIX })),
      "b.bin": checkpoint(dict({ b: tensor() })),
    },
    "DCP": dcpFiles({
      padding: { shape: [200_000], chunks: [[0, [0], [200_000], new Float32Array(200_000).fill(7)]] },
      w: COLUMNS,
    }),
    "DTensors": dtensorFiles(),
    "ZeRO": zeroFiles(3),
  }).map(([kind, files]) => [
    kind,
    Object.fromEntries(Object.entries(files).map(([path, content]) => [path, Buffer.from(content, "latin1")])),
  ]),
);

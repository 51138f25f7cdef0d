// Each target makes a case and runs it. It may throw only a TensorfileError.
import { Buffer } from "node:buffer";
import { createPrivateKey, createPublicKey, sign } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { deserialize, serialize } from "../../mod.ts";
import { openCheckpoint } from "../../src/convert.ts";
import { isByteLevel, markPipelineOf, preTokenizerOf } from "../../src/compute/gguf/tokenizer/pipeline.ts";
import { addedTokensOf } from "../../src/compute/gguf/tokenizer/added_tokens.ts";
import { scoreByMerges } from "../../src/compute/gguf/tokenizer/merges.ts";
import { parseSentencePiece } from "../../src/compute/gguf/tokenizer/sentencepiece.ts";
import { framingOf } from "../../src/compute/gguf/tokenizer/special_tokens.ts";
import { parseTokenizerJson } from "../../src/compute/gguf/tokenizer/tokenizer_json.ts";
import { editConfig } from "../../src/write/folder/config_edit.ts";
import { explain } from "../../src/format/errors.ts";
import { parseIndex } from "../../src/format/shard_index.ts";
import { decodeBundle, encodeBundle } from "../../src/integrity/bundle.ts";
import { generateKeys, verified } from "../../src/integrity/mod.ts";
import { sha256 } from "../../src/engine/digests.ts";
import { messageOf } from "../../src/integrity/seal.ts";
import * as make from "../checkpoints.ts";
import * as ranks from "../distributed.ts";
import * as onnx from "../onnx.ts";
import { f32, rawFile, ROOT } from "../support.ts";
import * as tokenizers from "../tokenizers.ts";
import { mutate } from "./mutate.ts";

const bytesOf = (text) => Buffer.from(text, "latin1");
const textOf = (bytes) => Buffer.from(bytes).toString("latin1");
const NUMBERS = "0 1 2 4 8 -1 -0 1.0 1e0 01 4294967296 9007199254740992 18446744073709551615 18446744073709551616 1e999"
  .split(" ");
const JSON_WORDS = [
  ...NUMBERS,
  ...String
    .raw`null true [] {} [0] "" , : [ ] { } " \ \u0000 \ud800 \ud83d\ude00 "\u0061" "F4" "F6_E2M3" "BOOL" "f32" "dtype" "shape"`
    .split(" "),
  ...String.raw`"data_offsets" "__metadata__" "__proto__" "x":1, "weight_map" "../a" "/a" ["U8",[0],[0,0]] {"U8":null}`
    .split(" "),
  ...[" ", "\n", "\t", "\f", "\xef\xbb\xbf", "\xc3\xa9", "\xed\xa0\x80", "\xc0\x80", "[".repeat(126) + "]".repeat(126)],
];
const HEADERS = [
  `{"__metadata__":{"long":"${'x\\"\\\\'.repeat(30)}"},"a":{"dtype":"U8","shape":[16],"data_offsets":[0,16]}}`,
  '{"__metadata__":{"format":"pt","k":"v\\n"},"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},"b":{"dtype":"U8","shape":[8],"data_offsets":[8,16]}}  ',
  '{"b":{"dtype":"I16","shape":[4],"data_offsets":[8,16]},"a":{"dtype":"I16","shape":[4],"data_offsets":[0,8]},"__metadata__":null}',
  ' { "e" : { "shape" : [ 0, 3 ], "data_offsets" : [ 0, 0 ], "dtype" : "F16", "more" : { "x" : [ 1.5, "s" ] } }, "\\u00e9" : {"dtype":"F4","shape":[32],"data_offsets":[0,16]} }',
  '{"s":{"dtype":"F64","shape":[],"data_offsets":[0,8]},"t":{"dtype":"F64","shape":[],"data_offsets":[8,16]}}',
];
const INDEXES = [
  '{"metadata":{"total_size":16},"weight_map":{"a":"m-00001-of-00002.safetensors","b":"sub/m2"}}',
  '\xef\xbb\xbf{\r\n  "weight_map": { "\\u00e9": "a" },\r\n "x": [1.5, null]}',
];

const { call, dict, global, int, text, tuple, tensor, storage } = make;
const numpyDtype = (code) =>
  `${call("numpy.dtype", text(code), "\x89", "\x88")}${tuple(int(3), text("<"), "NNN", int(-1), int(-1), int(0))}b`;
const PICKLES = [
  dict({
    w: tensor([2, 3], [3, 1]),
    t: tensor([3, 2], [1, 3]),
    step: int(4),
    e: tensor([4, 2], [0, 1], { offset: 1 }),
  }),
  make.module({ weight: call("torch._utils._rebuild_parameter", tensor(), "\x88", call("collections.OrderedDict")) }, {
    inner: make.module({ b: tensor() }),
  }),
  `]q\0(${
    tensor([2], [2], { from: storage("0", "BFloat16"), flags: dict({ neg: "\x88" }) })
  }q\x01h\x01h\0G\x3f\xf0\0\0\0\0\0\0I12\nVa\\u00e9\n\x8f(K\x01\x90e`,
  dict({
    a: `${call("numpy.core.multiarray._reconstruct", global("numpy.ndarray"), tuple(int(0)), "C\x01b")}${
      tuple(int(1), tuple(int(2)), numpyDtype("f4"), "\x89", "C\x0812345678")
    }b`,
    b: call("numpy._core.numeric._frombuffer", "C\x041234", numpyDtype("i2"), tuple(int(2)), text("F")),
    c: call(
      "torch._utils._rebuild_tensor_v3",
      storage("0", "Byte"),
      int(0),
      tuple(int(4)),
      tuple(int(1)),
      "\x89",
      "N",
      global("torch.float8_e4m3fn"),
    ),
  }),
];
const PICKLE_WORDS = [
  ..."()tR0b12N]}aesuQ.\x81\x85\x86\x87\x88\x91\x92\x93\x94\x97ohq",
  int(0),
  int(2 ** 40),
  int(2 ** 62),
  "J\xff\xff\xff\xff",
  "h\0",
  text("storage"),
  storage(),
  tensor(),
  global("torch.Tensor"),
  global("_codecs.encode"),
];
const LEGACY = (root) =>
  `\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.\x80\x02M\xe9\x03.\x80\x02}.\x80\x02${root}.\x80\x02]${
    text("0")
  }a.\x06\0\0\0\0\0\0\0${make.COUNTING}`;
const NPYS = [
  make.npy("<f4", [2, 3], make.COUNTING),
  make.npy(">i2", [3, 4], make.COUNTING, true),
  make.npy("|b1", [], "\x01"),
  make.npy("<c8", [3], make.COUNTING),
];
const NPY_WORDS = [
  ...NUMBERS,
  "'<f8'",
  "'|O'",
  "'<U3'",
  "'=f2'",
  "[('a','<f4')]",
  "True",
  "()",
  "(0,)",
  ",",
  "3L",
  "'shape'",
  "\x02\0",
];
const ZIPS = [false, true].flatMap((
  deflate,
) => [
  make.checkpoint(PICKLES[0], { byteorder: "little" }, { deflate }),
  make.zip({ "a.npy": NPYS[0], "b.npy": NPYS[1] }, { deflate }),
]).map(textOf);
const ZIP_WORDS = [
  "PK\x03\x04",
  "PK\x01\x02",
  "PK\x05\x06",
  "PK\x06\x06",
  "PK\x06\x07",
  "\x01\0\x18\0",
  "../",
  "data.pkl",
  "big",
  "\x08\0",
];

const KEPT = join(ROOT, "tests/signed/v1/ed25519");
const SIGNED = readFileSync(`${KEPT}.safetensors`);
const SIGNER = createPublicKey(readFileSync(`${KEPT}.pub`));
const SIGNED_END = 8 + SIGNED.readUInt32LE(0);
const SEAL = "tensorfile.seal.";
const SEAL_WORDS = [
  ...NUMBERS.map((number) => `"${number}"`),
  '""',
  '"none"',
  '"ecdsa-p256"',
  '"4096"',
  `"${SEAL}set":"s","${SEAL}shard":"1/1",`,
  `"${SEAL}shard":"2/1",`,
  "=",
  ...JSON_WORDS,
];
const bundleKey = createPrivateKey(generateKeys().privateKey);
const bundlePublicKey = createPublicKey(bundleKey);
const BUNDLE = encodeBundle(
  { digests: new Map([["a", "00".repeat(32)], ["b/c", "ff".repeat(32)]]), ignoredPaths: [".git"] },
  bundleKey,
  { name: "m", hasLinks: false },
);
const STATEMENT = atob(JSON.parse(BUNDLE).dsseEnvelope.payload);

/** The bytes of a safetensors file with a changed header, and now and then a changed length or size. */
export function headerCase(random) {
  const file = rawFile(bytesOf(mutate(random, HEADERS, JSON_WORDS)), random(10) ? 16 : random(24));
  return random(20) ? file : bytesOf(mutate(random, [textOf(file)], ["\0"]));
}

const RANK_WORDS = [...PICKLE_WORDS, int(1), int(2), int(3), text("w"), text("dim"), text("__1_0.distcp")];
const GGUFS = [[ranks.GGUF_PLAIN], [ranks.GGUF_PACKED, ranks.GGUF_PLAIN]].map((tensors) =>
  ranks.gguf(ranks.GGUF_VALUES, tensors)
);
const GGUF_WORDS = [
  ...[0, 1, 8, 9, 30, 2 ** 32 - 1].map(ranks.u32),
  ...[0, 32, 2 ** 53].map(ranks.u64),
  ranks.ggufString("general.alignment"),
];
const ONNX_WORDS = [
  ...[0, 1, 8, 23, 27, 2 ** 31, 2 ** 53, -1].flatMap((value) => [onnx.number(1, value), onnx.number(2, value)]),
  ...["../w", "data", "", "1e3"].flatMap((value) => ["location", "offset"].map((key) => onnx.entry(13, key, value))),
  ...[3, 4, 5, 7, 9, 10, 11].map((field) => onnx.bytes(field, onnx.floats(1, 2))),
  onnx.number(14, 1),
];
const ONNX_TENSORS = [
  onnx.tensor("w", 1, [2], onnx.raw(onnx.floats(1, 2))),
  onnx.tensor("w", 7, [2], onnx.bytes(7, onnx.varint(-1), onnx.varint(300))),
  onnx.tensor("w", 27, [4], onnx.bytes(5, "\x01\x02\x03\x3f")),
  onnx.tensor("w", 1, [2], onnx.external({ location: "data/w.bin", offset: 4 })),
];

/** Most changes to a whole file only break the length of a message, so half of them are made inside one tensor. */
function onnxCase(random) {
  if (random(2)) return mutate(random, [onnx.EVERY_STORAGE], ONNX_WORDS);
  return onnx.onnx([onnx.bytes(5, mutate(random, ONNX_TENSORS, ONNX_WORDS))]);
}

const CONFIGS = ['{"dtype": "float32", "a": [{"torch_dtype": "half"}], "quantization_config": {"b": 1}, "c": NaN}'];

/** `filesOf` makes a folder's files, and passes each pickle through the function that it is given. */
const folderCase = (filesOf) => (random, path) => {
  for (
    const [name, content] of Object.entries(
      filesOf((pickle) => random(3) ? mutate(random, [pickle], RANK_WORDS) : pickle, random),
    )
  ) {
    mkdirSync(dirname(join(path, name)), { recursive: true });
    writeFileSync(join(path, name), content, "latin1");
  }
  readAll(path);
};

// The last chunk is the shorter one, which shows that no rank is missing.
function rankShards(_, random) {
  return Object.fromEntries([0, 2].map((offset, rank) => {
    const sharding = `{"w":{"saved_offsets":[0,${offset}]}}`;
    const metadata = { DCP_SHARDING_INFO: random(2) ? mutate(random, [sharding], JSON_WORDS) : sharding };
    return [
      `shard-0000${rank + 1}-model-00001-of-00001.safetensors`,
      serialize({ w: rank ? f32([1, 1], [2]) : f32([1, 2], [0, 1]) }, { metadata }),
    ];
  }));
}

function convert(bytes, path) {
  writeFileSync(path, bytes);
  readAll(path);
}

function readAll(path, options = {}) {
  using model = openCheckpoint(path, { mmap: false, ...options });
  // Within the limits, a view may expand to a gigabyte.
  if (model.keys().every((name) => model.info(name).byteLength < 1e5)) serialize(model);
}

/** Half the cases get a right checksum again, so that they reach what is checked after it. */
function checkSealed(random) {
  let json = mutate(random, [textOf(SIGNED.subarray(8, SIGNED_END))], SEAL_WORDS);
  let trust = { key: SIGNER };
  const open = () => deserialize(rawFile(bytesOf(json), SIGNED.subarray(SIGNED_END)));
  if (random(2)) {
    const model = open();
    const dataOffset = 8 + json.length;
    const tensors = Array.from(
      model.keys(),
      (name) => ({ ...model.info(name), byteOffset: model.info(name).byteOffset - dataOffset }),
    );
    json = json.replace(
      /(?<=seal\.checksum":")\w{64}/,
      sha256().update(messageOf(tensors, model.metadata)).digest("hex"),
    );
    trust = { checksums: true };
  }
  serialize(verified(open(), trust));
}

/** Half the cases are signed again, for the same reason. */
function checkBundle(random) {
  const words = [...JSON_WORDS, '"shards","shard_size":0', '"blake3"'];
  const bundle = JSON.parse(BUNDLE);
  if (random(2)) return decodeBundle(bytesOf(mutate(random, [BUNDLE], words)), bundlePublicKey);
  const payload = mutate(random, [STATEMENT], words);
  const signed = `DSSEv1 28 application/vnd.in-toto+json ${payload.length} ${payload}`;
  Object.assign(bundle.dsseEnvelope, {
    payload: btoa(payload),
    signatures: [{ sig: sign("sha256", bytesOf(signed), bundleKey).toString("base64") }],
  });
  decodeBundle(bytesOf(JSON.stringify(bundle)), bundlePublicKey);
}

const SENTENCEPIECES = [[
  tokenizers.piece("<unk>", 0, 2),
  tokenizers.piece("▁a", -1),
  tokenizers.piece("b", -2, 1),
  tokenizers.piece("c".repeat(130), -3, 4),
  tokenizers.BPE_TRAINER,
  onnx.bytes(3, onnx.bytes(1, "identity"), onnx.number(3, 0)),
].join("")];
const TOKENIZER_JSONS = [
  tokenizers.byteLevelJson(),
  tokenizers.markJson({}, { vocab: { "▁": 3, a: 4, "▁a": 5, "\n\u0001": 6 }, merges: ["▁ a"] }),
].map((json) => textOf(Buffer.from(JSON.stringify(json))));

function checkSentencePiece(random) {
  const { vocabulary } = parseSentencePiece(bytesOf(mutate(random, SENTENCEPIECES, ONNX_WORDS)), 3 + random(3));
  vocabulary.pad();
  vocabulary.encodeTexts();
}

function checkTokenizerJson(random) {
  const json = parseTokenizerJson(bytesOf(mutate(random, TOKENIZER_JSONS, JSON_WORDS)), 8);
  addedTokensOf({ json, config: new Map(), listed: new Map() }, []);
  framingOf(json, new Map());
  if (isByteLevel(json)) preTokenizerOf(json);
  else scoreByMerges(json, markPipelineOf(json));
}

/** For a parser whose caller turns its faults into errors. */
const inner = (run) => (random) => {
  try {
    run(random);
  } catch (error) {
    throw explain("parse", error);
  }
};

/** Each takes a random number generator, and a path that it may write to. */
export const TARGETS = {
  header: (random) => serialize(deserialize(headerCase(random))),
  index: inner((random) => parseIndex(bytesOf(mutate(random, INDEXES, JSON_WORDS)))),
  pickle(random, path) {
    const root = mutate(random, PICKLES, PICKLE_WORDS);
    const kind = random(4);
    if (kind === 0) convert(bytesOf(`\x80\x04${root}.`), path);
    else if (kind === 1) convert(bytesOf(LEGACY(root)), path);
    else convert(make.checkpoint(root), path);
  },
  zip: (random, path) => convert(bytesOf(mutate(random, ZIPS, ZIP_WORDS)), path),
  npy: (random, path) => convert(bytesOf(mutate(random, NPYS, NPY_WORDS)), path),
  dcp: folderCase((change) => ranks.dcpFiles({ w: ranks.COLUMNS }, change)),
  "dcp-safetensors": folderCase(rankShards),
  dtensor: folderCase(ranks.dtensorFiles),
  zero1: folderCase((change) => ranks.zeroFiles(1, change)),
  zero3: folderCase((change) => ranks.zeroFiles(3, change)),
  gguf(random, path) {
    writeFileSync(path, bytesOf(mutate(random, GGUFS, GGUF_WORDS)));
    readAll(path, { skipUnsupported: true });
  },
  onnx(random, path) {
    mkdirSync(join(path, "data"), { recursive: true });
    writeFileSync(join(path, "data/w.bin"), onnx.EVERY_STORAGE_DATA, "latin1");
    writeFileSync(join(path, "model.onnx"), onnxCase(random), "latin1");
    readAll(join(path, "model.onnx"), { skipUnsupported: true });
  },
  config: inner((random) =>
    editConfig(bytesOf(mutate(random, CONFIGS, JSON_WORDS)), { dtype: "BF16", isDequantized: true })
  ),
  sentencepiece: inner(checkSentencePiece),
  "tokenizer-json": inner(checkTokenizerJson),
  seal: checkSealed,
  bundle: inner(checkBundle),
};

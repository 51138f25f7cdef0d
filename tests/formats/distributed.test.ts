import assert from "node:assert/strict";
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { open, serialize } from "../../mod.ts";
import { convert, openCheckpoint } from "../../src/convert.ts";
import { call, checkpoint, COUNTING, dict, global, int, npy, raw, tensor, text, tuple } from "../checkpoints.ts";
import {
  COLUMNS,
  dcpFiles,
  dense,
  dtensor,
  dtensorFiles,
  gguf,
  GGUF_PACKED,
  GGUF_PLAIN,
  GGUF_VALUES,
  meshAt,
  rankFiles,
  u32,
  zeroFiles,
} from "../distributed.ts";
import { f32, flipped, SEEDED, workplace } from "../support.ts";

const MATRIX = [0, 1, 2, 3, 4, 5];
const rankShard = (offsets, sizes, values) =>
  serialize({ w: f32(sizes, values) }, {
    metadata: { DCP_SHARDING_INFO: JSON.stringify({ w: { saved_offsets: offsets } }) },
  });
const FORMS = {
  dcp: dcpFiles({ w: COLUMNS }),
  "dcp-safetensors": Object.fromEntries(
    COLUMNS.chunks.map((
      [rank, ...rest],
    ) => [`shard-0000${rank + 1}-model-00001-of-00001.safetensors`, rankShard(...rest)]),
  ),
  dtensor: dtensorFiles(),
  zero1: zeroFiles(1),
  zero3: zeroFiles(3),
};
const valuesIn = (model) => Object.fromEntries(Array.from(model, ([name, { data }]) => [name, [...data]]));

for (const [form, files] of Object.entries(FORMS)) {
  test(`${form}: the ranks are joined, and a missing one is named`, async () => {
    using at = workplace();
    at.put(files);
    const { format } = await convert(at(), at("out/"));
    const more = { zero1: { b: [6, 7, 8], head: MATRIX, frozen: [9] }, zero3: { b: [6, 7, 8], head: MATRIX } }[form];
    assert.deepEqual([format, valuesIn(open(at("out")))], [form.replace(/\d/, ""), { w: MATRIX, ...more }]);
    {
      using model = openCheckpoint(at());
      assert.deepEqual([...model.slice("w", null, [null, null, -2]).data], [2, 0, 5, 3]);
    }
    rmSync(at("out"), { recursive: true });
    rmSync(at(Object.keys(files).find((name) => /__0_|shard-00001|rank_0[._]/.test(name))));
    await assert.rejects(convert(at(), at("out/")), { code: "missing-shard", message: /__0_0|shard 1 |rank 0 / });
    assert(!existsSync(at("out")));
  });
}

test("groups of experts are stacked, and copies that differ between ranks are refused", async () => {
  const joined = async (ranks, options) => {
    using at = workplace();
    at.put(rankFiles(ranks));
    await convert(at(), at("out.safetensors"), options);
    return valuesIn(open(at("out.safetensors"), { mmap: false }));
  };
  const grouped = (axes) =>
    COLUMNS.chunks.flatMap(([rank, , sizes, values]) =>
      [0, 1].map((group) => {
        const mesh = meshAt({ [axes[0]]: rank }, meshAt({ [axes[0]]: rank, [axes[1]]: group }));
        return [dict({ w: dtensor(mesh, sizes) }), values.map((value) => value + 6 * group)];
      })
    );
  assert.deepEqual(await joined(grouped(["ep_fsdp", "ep"])), { w: [...Array(12).keys()] });
  const differs = { code: "unsupported-checkpoint", message: /different in ".*rank_0.pt" and ".*rank_1.pt"/ };
  await assert.rejects(joined(grouped(["dp", "other"])), differs);

  const withBuffer = (rank, values) => [dict({ w: dtensor(meshAt({ dp: rank }), [2, 3]), first: dense([1]) }), values];
  assert.deepEqual(await joined([withBuffer(0, MATRIX), withBuffer(1, [...MATRIX, 9])]), { w: MATRIX, first: [0] });
  await assert.rejects(joined([withBuffer(0, MATRIX), withBuffer(1, MATRIX.with(5, 9))]), differs);
  const columns = COLUMNS.chunks.map(([rank, , sizes, values]) => [
    dict({ w: dtensor(meshAt({ dp: rank }), sizes), first: dense([1]) }),
    values,
  ]);
  await assert.rejects(joined(columns), { ...differs, tensor: "first" });
  assert.deepEqual(await joined(columns, { skipUnsupported: true }), { w: MATRIX });
});

test("DCP as safetensors is joined only if something shows that its last rank is there", () => {
  using at = workplace();
  const name = "model.embed_tokens.weight";
  const put = (rank) =>
    at.put({
      [`m/shard-0000${rank + 1}-model-00001-of-00001.safetensors`]: serialize({ [name]: f32([2, 1], [1, 2]) }, {
        metadata: { DCP_SHARDING_INFO: JSON.stringify({ [name]: { saved_offsets: [2 * rank, 0] } }) },
      }),
    });
  put(0);
  put(1);
  assert.match(at.cli("convert m -o out/", 1), /--ranks/);
  assert.match(at.cli("convert m --ranks 3 -o out/", 1), /lacks the files of shard 3 of 3/);
  assert.match(at.cli("inspect m --ranks 2"), /\[4, 1\]/);
  at.put({ "m/config.json": '{"vocab_size": 6, "hidden_size": 1}' });
  assert.match(at.cli("convert m -o out/", 1), /\[4, 1\], but its configuration has 6 tokens/);
  put(2);
  at.cli("convert m -o out/");
  assert.deepEqual(open(at("out")).info(name).shape, [6, 1]);
});

test("any grid of uneven chunks, in any order, is the tensor", async () => {
  const cuts = fc.array(fc.integer({ min: 1, max: 3 }), { minLength: 1, maxLength: 3 });
  await fc.assert(
    fc.asyncProperty(cuts, cuts, fc.boolean(), async (heights, widths, isReversed) => {
      using at = workplace();
      const startOf = (lengths, i) => lengths.slice(0, i).reduce((a, b) => a + b, 0);
      const shape = [heights, widths].map((all) => startOf(all));
      const chunks = heights.flatMap((height, i) =>
        widths.map((width, j) => {
          const [top, left] = [startOf(heights, i), startOf(widths, j)];
          const values = Array.from(
            { length: height * width },
            (_, k) => (top + Math.floor(k / width)) * shape[1] + left + k % width,
          );
          return [(i + j) % 3, [top, left], [height, width], values];
        })
      );
      at.put(dcpFiles({ w: { shape, chunks: isReversed ? chunks.reverse() : chunks } }));
      using model = openCheckpoint(at());
      assert.deepEqual([...(await model.read()).get("w").data], [...Array(shape[0] * shape[1]).keys()]);
    }),
    { ...SEEDED, numRuns: 40 },
  );
});

test("a gap, an overlap and a damaged chunk are errors that say where", async () => {
  using at = workplace();
  const refused = async (files, message) => {
    at.put(files);
    await assert.rejects(convert(at(), at("out.safetensors")), { code: "corrupt-checkpoint", message });
    assert(!existsSync(at("out.safetensors")));
  };
  await refused(dcpFiles({ w: { ...COLUMNS, shape: [2, 4] } }), /"w" has a gap: no file holds \[0:2, 3:4\]/);
  const overlapping = COLUMNS.chunks.with(1, [1, [0, 1], [2, 2], [1, 2, 4, 5]]);
  await refused(
    dcpFiles({ w: { ...COLUMNS, chunks: overlapping } }),
    /"w" has an overlap: "__0_0.distcp".*"__1_0.distcp"/,
  );
  at.put(FORMS.dcp);
  const bytes = readFileSync(at("__1_0.distcp"));
  writeFileSync(at("__1_0.distcp"), flipped(bytes, bytes.indexOf(new Uint8Array(new Float32Array([2, 5]).buffer))));
  await refused({}, /__1_0.distcp/);
  for (const command of ["stats .", "show . w", "load .", "cast . -t fp16 -o out.safetensors"]) {
    assert.match(at.cli(command, 1), /corrupt-checkpoint/);
  }
});

test("GGUF gives typed metadata and its plain tensors, and names its blocks", async () => {
  using at = workplace();
  at.put({ "m.gguf": gguf(GGUF_VALUES, [GGUF_PLAIN, GGUF_PACKED]) });
  await assert.rejects(convert(at("m.gguf"), at("out")), { code: "unsupported-dtype", message: /"q".*Q8_0/ });
  using model = openCheckpoint(at("m.gguf"), { skipUnsupported: true });
  assert.deepEqual([valuesIn(model), model.info("w").shape], [{ w: MATRIX }, [2, 3]]);
  assert.deepEqual({ ...model.summary.gguf }, {
    "general.architecture": { type: "string", value: "llama" },
    "llama.block_count": { type: "u32", value: 2 },
    seed: { type: "u64", value: 2n ** 63n + 1n },
    tokens: { type: "string", value: ["a", "\x1b[é"] },
  });
  const listing = at.cli("inspect m.gguf");
  assert.match(listing, /2 tensors, 70 parameters[^]*q +Q8_0 +\[2, 32\][^]*llama\.cpp/);
  assert(!listing.includes("\x1b"));
  assert.throws(() => open(at("m.gguf")), { code: "not-safetensors" });
  assert.match(at.cli("extract m.gguf --skip-unsupported -i * -o out.gguf", 1), /only safetensors is written/);
});

test("any part of a split GGUF model stands for all, and a missing one is named", () => {
  using at = workplace();
  const part = (number, tensor) =>
    gguf({ "split.no": u32(4) + u32(number), "split.count": u32(4) + u32(2), "split.tensors.count": u32(5) + u32(2) }, [
      tensor,
    ]);
  at.put({ "m-00001-of-00002.gguf": part(0, GGUF_PLAIN), "m-00002-of-00002.gguf": part(1, GGUF_PLAIN.with(0, "v")) });
  for (const path of [at(), at("m-00002-of-00002.gguf")]) {
    using model = openCheckpoint(path);
    assert.deepEqual(valuesIn(model), { w: MATRIX, v: MATRIX });
  }
  assert.equal(at.json("audit .").numbers.tensors, 2);
  rmSync(at("m-00002-of-00002.gguf"));
  assert.throws(() => openCheckpoint(at()), { code: "missing-shard", message: /m-00002-of-00002/ });
});

test("an object array gives the arrays in it, and a sound file of another kind is named", () => {
  using at = workplace();
  const dtype = (code) =>
    `${call("numpy.dtype", text(code), "\x89", "\x88")}${
      tuple(int(3), text(code === "O8" ? "|" : "<"), "NNN", int(-1), int(-1), int(0))
    }b`;
  const array = (shape, code, data) =>
    `${call("numpy.core.multiarray._reconstruct", global("numpy.ndarray"), tuple(int(0)), "C\x01b")}${
      tuple(int(1), tuple(...shape.map(int)), dtype(code), "\x89", data)
    }b`;
  const holding = (value) => npy("|O", [], `\x80\x03${array([], "O8", `](${value}e`)}.`);
  at.put({
    "arrays.npy": holding(dict({ w: array([6], "f4", `C\x18${COUNTING}`) })),
    "none.npy": holding(dict({ step: int(1) })),
    "model.h5": "\x89HDF\r\n\x1a\n\0",
    "model.joblib": `\x80\x04${call("joblib.numpy_pickle.NumpyArrayWrapper")}\x0f${raw(new Uint8Array(20).fill(255))}.`,
  });
  using model = openCheckpoint(at("arrays.npy"));
  assert.deepEqual(valuesIn(model), { w: MATRIX });
  assert.throws(() => openCheckpoint(at("none.npy")), { code: "unsupported-dtype" });
  assert.throws(() => openCheckpoint(at("model.h5")), { code: "unsupported-checkpoint", message: /an HDF5 file/ });
  assert.throws(() => openCheckpoint(at("model.joblib")), { code: "unsupported-checkpoint", message: /a joblib file/ });
});

test("every command reads a checkpoint, and points to the weights in a trainer's", () => {
  using at = workplace();
  const state = dict({
    state_dict: dict({ "net.w": tensor([2, 3], [3, 1]) }),
    optimizer_states: tuple(dict({ m: tensor() })),
  });
  at.put({ "last.ckpt": checkpoint(state) });
  const [, select] = /or (--select \S+) for the model/.exec(at.cli("inspect last.ckpt"));
  at.cli(`cast last.ckpt ${select} --dtype bfloat16 -o half.safetensors`);
  assert.equal(open(at("half.safetensors")).info("w").dtype, "BF16");
  assert.match(at.cli(`diff last.ckpt half.safetensors ${select} --ignore-dtype`), /^The models are equal/);
  assert.equal(at.json(`stats last.ckpt ${select}`).tensors[0].max, 5);
  assert.deepEqual(at.json("show last.ckpt state_dict.net.w[1]").values, [3, 4, 5]);
  assert.equal(at.json("load last.ckpt --check").tensors, 2);
  assert.equal(at.json("extract last.ckpt -i optimizer* -o moments.safetensors").tensors, 1);
  assert.equal(at.json("validate last.ckpt", 1).error.code, "not-safetensors");
  assert.match(at.cli("stats half.safetensors --select net", 2), /safetensors already/);
});

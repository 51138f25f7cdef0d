// Makes the files of distributed checkpoints and of GGUF, so that these tests need no Python. `tests/owners` uses the real tools.
import { Buffer } from "node:buffer";
import { call, checkpoint, dict, global, int, object, raw, storage, tensor, text, tuple } from "./checkpoints.ts";

const list = (...items) => `](${items.join("")}e`;
const size = (lengths) => call("torch.Size", tuple(...lengths.map(int)));
const floats = (values) => raw(new Float32Array(values));
export const dense = (shape, key = "0") =>
  tensor(shape, shape.map((_, axis) => shape.slice(axis + 1).reduce((a, b) => a * b, 1)), { from: storage(key) });
const DCP = "torch.distributed.checkpoint.metadata.";

/** The files of a DCP folder. Each tensor is `{ shape, chunks }`, and each chunk `[rank, offsets, sizes, values]`. */
export function dcpFiles(tensors, change = (pickle) => pickle) {
  const files = {};
  const locations = [];
  const entries = Object.entries(tensors).map(([name, { shape, chunks }]) => {
    for (const [rank, offsets, sizes, values] of chunks) {
      const file = `__${rank}_0.distcp`;
      files[file] ??= "";
      const bytes = raw(checkpoint(dense(sizes), { "data/0": floats(values) }));
      locations.push(
        object(`${DCP}MetadataIndex`, { fqn: text(name), offset: size(offsets) }),
        object("torch.distributed.checkpoint.filesystem._StorageInfo", {
          relative_path: text(file),
          offset: int(files[file].length),
          length: int(bytes.length),
        }),
      );
      files[file] += bytes;
    }
    return [
      name,
      object(`${DCP}TensorStorageMetadata`, {
        properties: `${global(`${DCP}TensorProperties`)})\x81${tuple(global("torch.float32"))}b`,
        size: size(shape),
        chunks: list(
          ...chunks.map(([, offsets, sizes]) =>
            object(`${DCP}ChunkStorageMetadata`, { offsets: size(offsets), sizes: size(sizes) })
          ),
        ),
      }),
    ];
  });
  const root = object(`${DCP}Metadata`, {
    state_dict_metadata: dict(Object.fromEntries(entries)),
    storage_data: `}(${locations.join("")}u`,
  });
  return { ...files, ".metadata": `\x80\x02${change(root)}.` };
}

/** A matrix of 2 by 3 that counts from 0, cut unevenly along its columns. */
export const COLUMNS = { shape: [2, 3], chunks: [[0, [0, 0], [2, 2], [0, 1, 3, 4]], [1, [0, 2], [2, 1], [2, 5]]] };

const DEVICE_MESH = "torch.distributed.device_mesh.DeviceMesh";

/** A rank's view of a device mesh, from its index on each named axis. */
export const meshAt = (place, root) =>
  object(DEVICE_MESH, {
    _coordinate_on_dim: list(...Object.values(place).map(int)),
    _mesh_dim_names: tuple(...Object.keys(place).map(text)),
    _root_mesh: root ?? "N",
  });

/** A DTensor of 2 by 3 whose local part has `sizes`. It is cut along its columns, or else replicated. */
export function dtensor(mesh, sizes) {
  const placements = "torch.distributed.tensor.placement_types";
  const spec = object("torch.distributed.tensor._dtensor_spec.DTensorSpec", {
    mesh,
    placements: tuple(
      sizes[1] < 3 ? object(`${placements}.Shard`, { dim: int(1) }) : object(`${placements}.Replicate`, {}),
    ),
  });
  const type = global("torch.distributed.tensor.DTensor");
  return call(
    "torch._tensor._rebuild_from_type_v2",
    global("torch._utils._rebuild_wrapper_subclass"),
    type,
    tuple(type, global("torch.float32"), size([2, 3]), tuple(int(3), int(1)), int(0), "N", "N", "\x89"),
    tuple("N", dict({ _local_tensor: dense(sizes), _spec: spec })),
  );
}

/** One file for each rank, from its pickle and the values of its storage. */
export const rankFiles = (ranks) =>
  Object.fromEntries(ranks.map(([pickle, values], rank) => [
    `model_world_size_${ranks.length}_rank_${rank}.pt`,
    checkpoint(pickle, { "data/0": floats(values) }),
  ]));

/** The same matrix as `w`, in one file of DTensors for each of two ranks. */
export function dtensorFiles(change = (pickle) => pickle) {
  return rankFiles(
    COLUMNS.chunks.map((
      [rank, , sizes, values],
    ) => [change(dict({ w: dtensor(meshAt({ dp: rank }), sizes) })), values]),
  );
}

/** Two ranks of ZeRO with `w`, which is the same matrix, `b` = [6, 7, 8], a tied `head`, and at stage 1 a `frozen` = [9]. */
export function zeroFiles(stage, change = (pickle) => pickle) {
  const shares = stage === 3 ? [[0, 1, 2, 6, 7], [3, 4, 5, 8, -1]] : [[0, 1, 2, 3, 4, 5], [6, 7, 8]];
  const model = dict({
    module: dict(stage === 1 ? { frozen: dense([1]) } : {}),
    param_shapes: list(dict({ w: size([2, 3]), b: size([3]) })),
    shared_params: dict({ head: text("w") }),
  });
  const files = { latest: "step" };
  shares.forEach((values, rank) => {
    const key = stage === 3 ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    const state = dict({
      optimizer_state_dict: dict({ partition_count: int(2), [key]: list(dense([values.length])) }),
    });
    files[`step/zero_pp_rank_${rank}_mp_rank_00_optim_states.pt`] = checkpoint(change(state), {
      "data/0": floats(values),
    });
    files[`step/${stage === 3 ? `zero_pp_rank_${rank}_` : ""}mp_rank_00_model_states.pt`] = checkpoint(change(model), {
      "data/0": floats([9]),
    });
  });
  return files;
}

export const u32 = (value) => raw(new Uint32Array([value]));
export const u64 = (value) => raw(new BigUint64Array([BigInt(value)]));
export const ggufString = (value) => u64(Buffer.byteLength(value)) + raw(Buffer.from(value));

/** A GGUF file. `values` are encoded with their types, and each tensor is `[name, shape, type, data]`. */
export function gguf(values, tensors) {
  const padded = (bytes) => bytes.padEnd(32 * Math.ceil(bytes.length / 32), "\0");
  let head = `GGUF${u32(3)}${u64(tensors.length)}${u64(Object.keys(values).length)}`;
  let data = "";
  for (const [key, value] of Object.entries(values)) head += ggufString(key) + value;
  for (const [name, shape, type, bytes] of tensors) {
    head += ggufString(name) + u32(shape.length) + shape.toReversed().map(u64).join("") + u32(type) + u64(data.length);
    data += padded(bytes);
  }
  return padded(head) + data;
}

export const GGUF_VALUES = {
  "general.architecture": u32(8) + ggufString("llama"),
  "llama.block_count": u32(4) + u32(2),
  seed: u32(10) + u64(2n ** 63n + 1n),
  tokens: u32(9) + u32(8) + u64(2) + ggufString("a") + ggufString("\x1b[é"),
};
export const GGUF_PLAIN = ["w", [2, 3], 0, floats([0, 1, 2, 3, 4, 5])];
export const GGUF_PACKED = ["q", [2, 32], 8, "\0".repeat(68)];

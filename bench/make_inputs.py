"""make_inputs.py KIND PATH [ARGUMENT]: writes one input of the benchmark."""

import json
import pickle
import sys

import torch
from safetensors.torch import load_file, save_file

torch.manual_seed(0)
kind, path, *rest = sys.argv[1:]
PT = {"format": "pt"}


def llama(vocabulary, hidden, keys, inner, layers):
    shapes = {"model.embed_tokens.weight": (vocabulary, hidden), "model.norm.weight": (hidden,)}
    for layer in range(layers):
        parts = {
            "self_attn.q_proj": (hidden, hidden), "self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden), "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner), "input_layernorm": (hidden,), "post_attention_layernorm": (hidden,),
        }
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    return {name: torch.empty(shape).normal_(std=0.02).bfloat16() for name, shape in shapes.items()}


if kind == "1b":
    save_file(llama(128256, 2048, 512, 8192, 16), path, PT)
elif kind == "7b":
    save_file(llama(32000, 4096, 1024, 14336, 31), path, PT)
elif kind == "many":
    names = (f"model.layers.{i // 1000}.experts.{i % 1000}.weight" for i in range(100_000))
    save_file({name: (torch.randn(16, 16) * 0.02).bfloat16() for name in names}, path, PT)
elif kind == "million":
    save_file({f"layers.{i // 1000}.experts.{i % 1000}.weight": row for i, row in enumerate(map(torch.clone, torch.randn(10**6, 16).bfloat16()))}, path, PT)
elif kind == "tiny":
    save_file({"weight": torch.randn(8, 16), "bias": torch.randn(8), "scale": torch.randn(1)}, path, PT)
elif kind == "odd":
    shapes = [(1009, 331), (3, 100003), (50021, 7), (67, 129, 3, 3), (769, 1543), (9973,), (11, 13, 17, 19, 5), (257, 2053), (1, 7, 7919), (5, 5)]
    save_file({f"t{i}": torch.randn(shapes[i % 10]).to([torch.float32, torch.bfloat16, torch.float64][i % 3]) for i in range(500)}, path, PT)
elif kind == "metadata":
    tags = json.dumps({f"folder {i}": {f"tag é{j}": j for j in range(1000)} for i in range(1000)})
    save_file({"w": torch.randn(64, 64)}, path, {**PT, "ss_tag_frequency": tags, "modelspec.thumbnail": "QUJD" * 5_000_000, **{f"k{i}": "v" for i in range(10**5)}})
elif kind == "pair":
    values = torch.randn(int(rest[1]), 4096, 4096) * 0.5
    save_file({str(i): (row.abs() if "e8m0" in rest[0] else row).to(getattr(torch, rest[0])).clone() for i, row in enumerate(values)}, path)
elif kind == "sparse":
    size = int(float(rest[0])) // 200 * 2
    entries = {f"layers.{i}.weight": {"dtype": "BF16", "shape": [size // 2], "data_offsets": [i * size, (i + 1) * size]} for i in range(100)}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with open(path, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + 100 * size)
elif kind in ("pt", "legacy", "wide", "transposed"):
    change = {"wide": lambda t: t.float(), "transposed": lambda t: t.t().contiguous().t()}.get(kind, lambda t: t)
    tensors = {name: change(t) for name, t in load_file(rest[0], backend="pread").items()}
    torch.save(tensors, path, _use_new_zipfile_serialization=kind != "legacy")
elif kind == "pkl":
    with open(path, "wb") as file:
        pickle.dump({name: t.view(torch.uint8).numpy() for name, t in load_file(rest[0]).items()}, file, protocol=5)
elif kind == "nudged":
    save_file({name: t * 1.01 for name, t in load_file(rest[0]).items()}, path, PT)
else:
    save_file({name: t.to(getattr(torch, kind)) for name, t in load_file(rest[0]).items()}, path, PT)

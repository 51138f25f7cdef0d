"""computing.py KIND SOURCE TARGET [ARGUMENT]: the inputs and the peers of the jobs that compute a model.

With the ARGUMENT `imports`, a peer only imports what it needs.
"""

import json
import os
import sys

import torch
from safetensors.torch import load_file, save_file

kind, source, target, *rest = sys.argv[1:]
torch.manual_seed(0)
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": True, "vocab_size": 128256,
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8,
}


def write(tensors, config, names=("model.safetensors", "config.json")):
    os.makedirs(target)
    save_file(tensors, f"{target}/{names[0]}", {"format": "pt"})
    with open(f"{target}/{names[1]}", "w") as file:
        json.dump(config, file)


def layers():
    with open(source, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name[: -len("weight")]: entry["shape"] for name, entry in header.items() if "_proj" in name}


def noise(dtype, *shape):
    return torch.randint(120, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def packed(name, rows, columns):
    """Random tensors in the layout of a format that tensorfile does not write."""
    scales = lambda *shape: torch.rand(shape).half()
    state = {"blocksize": 64, "shape": [rows, columns], "nested_blocksize": 256, "nested_offset": 0.1}
    blocks = rows * columns // 64
    by_name = {
        "gptq": lambda: {
            "qweight": noise(torch.int32, columns // 8, rows), "qzeros": noise(torch.int32, columns // 128, rows // 8),
            "scales": scales(columns // 128, rows), "g_idx": (torch.randperm(columns) // 128).int(),
        },
        "awq": lambda: {
            "qweight": noise(torch.int32, columns, rows // 8), "qzeros": noise(torch.int32, columns // 128, rows // 8), "scales": scales(columns // 128, rows),
        },
        "bitsandbytes": lambda: {
            "weight": noise(torch.uint8, rows * columns // 2, 1), "weight.absmax": noise(torch.uint8, blocks), "weight.quant_map": torch.rand(16),
            "weight.nested_absmax": torch.rand(blocks // 256), "weight.nested_quant_map": torch.rand(256),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
        },
        "bitsandbytes-int8": lambda: {"weight": noise(torch.int8, rows, columns), "SCB": torch.rand(rows)},
        "mlx": lambda: {"weight": noise(torch.uint32, rows, columns * 3 // 32), "scales": scales(rows, columns // 64), "biases": scales(rows, columns // 64)},
        "mxfp4": lambda: {"up_blocks": noise(torch.uint8, 1, rows, columns // 32, 16), "up_scales": noise(torch.uint8, 1, rows, columns // 32) // 8 + 110},
    }
    return by_name[name]()


def with_experts(tensors, layout):
    """The same values, with each MLP cut into experts: 16 as Qwen3-MoE has them apart or stacked, or 2 as Llama 4 does."""
    count = 2 if layout == "transposed" else 16
    for block in [name.removesuffix("mlp.up_proj.weight") for name in tensors if "up_proj" in name]:
        gate, up, down = (tensors.pop(f"{block}mlp.{name}_proj.weight") for name in ("gate", "up", "down"))
        gate, up, down = gate.view(count, -1, 2048), up.view(count, -1, 2048), down.view(count, 2048, -1)
        for name, stack in {"gate": gate, "up": up, "down": down}.items() if layout == "apart" else ():
            tensors |= {f"{block}mlp.experts.{i}.{name}_proj.weight": matrix.clone() for i, matrix in enumerate(stack)}
        for name, stack in {"gate_up": torch.cat([gate, up], 1), "down": down}.items() if layout != "apart" else ():
            if layout == "stacked":
                tensors[f"{block}mlp.experts.{name}_proj"] = stack
            else:
                tensors[f"{block}feed_forward.experts.{name}_proj"] = stack.transpose(1, 2).contiguous()
    return tensors


if kind == "llama":
    write(load_file(source), LLAMA)
elif kind == "moe":
    write(with_experts(load_file(source), rest[0]), {"model_type": "llama4_text" if rest == ["transposed"] else "qwen3_moe"})
elif kind == "tenfold":
    entries, end = {}, 0
    for copy in range(13):
        for layer, shape in layers().items():
            entries[f"{copy}.{layer}weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * shape[0] * shape[1]]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(target, "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
elif kind == "adapter":
    rank = int(rest[0])
    factors = {}
    for layer, (rows, columns) in layers().items():
        factors[f"base_model.model.{layer}lora_A.weight"] = torch.randn(rank, columns) * 0.02
        factors[f"base_model.model.{layer}lora_B.weight"] = torch.randn(rows, rank) * 0.02
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted({layer.split(".")[-2] for layer in layers()})}
    write(factors, config, ("adapter_model.safetensors", "adapter_config.json"))
elif kind == "packed" and rest[0][0].isupper():
    import gguf

    writer, blocks = gguf.GGUFWriter(target, "llama"), gguf.GGMLQuantizationType[rest[0]]
    values, size = gguf.GGML_QUANT_SIZES[blocks]
    for layer, (rows, columns) in layers().items():
        writer.add_tensor(layer, (noise(torch.uint8, rows, columns // values * size) // 4 + 20).numpy(), raw_dtype=blocks)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
elif kind == "packed":
    section = {"bits": 3, "group_size": 64} if rest[0] == "mlx" else {"quant_method": rest[0].split("-")[0]}
    tensors = {layer + leaf: tensor for layer, shape in layers().items() for leaf, tensor in packed(rest[0], *shape).items()}
    write(tensors, {"quantization_config": section})
elif kind == "llmcompressor":
    from llmcompressor import model_free_ptq

    if rest != ["imports"]:
        model_free_ptq(source, target, scheme=rest[0], ignore=["lm_head", "re:.*embed_tokens"], device="cpu")
else:
    from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint

    if rest != ["imports"]:
        convert_checkpoint(source, target, converter=CompressedTensorsDequantizer(source))
os.sync()

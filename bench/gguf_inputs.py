"""gguf_inputs.py KIND TARGET TOKENIZER [SOURCE]: a model's folder that both converters take, with the tokenizer's files."""

import json
import math
import os
import shutil
import sys

kind, target, tokenizer, *rest = sys.argv[1:]
shutil.copytree(tokenizer, target)

if kind == "llama":
    with open(f"{rest[0]}/config.json") as file:
        config = json.load(file) | {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 5e5}
    os.link(f"{rest[0]}/model.safetensors", f"{target}/model.safetensors")
else:
    # Gemma 3 12B with four more blocks, as a sparse file of 25 GB.
    hidden, inner, head, blocks = 3840, 15360, 256, 52
    config = {
        "architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "vocab_size": 262208, "hidden_size": hidden,
        "intermediate_size": inner, "num_hidden_layers": blocks, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": head,
    }
    layers = {
        "self_attn.q_proj": [16 * head, hidden], "self_attn.k_proj": [8 * head, hidden], "self_attn.v_proj": [8 * head, hidden],
        "self_attn.o_proj": [hidden, 16 * head], "self_attn.q_norm": [head], "self_attn.k_norm": [head],
        "mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner],
    } | {f"{name}_layernorm": [hidden] for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")}
    shapes = {"embed_tokens": [config["vocab_size"], hidden], "norm": [hidden]}
    shapes |= {f"layers.{block}.{name}": shape for block in range(blocks) for name, shape in layers.items()}
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with open(f"{target}/model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)

with open(f"{target}/config.json", "w") as file:
    json.dump(config, file)

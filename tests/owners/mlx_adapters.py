"""Makes adapters with mlx-lm, merges them with the command, and compares outputs in mlx-lm.

Its argument is the command, as JSON. It prints one line of JSON.
"""
import itertools
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../tools/architectures"))
warnings.filterwarnings("ignore")
# PyTorch comes first, since it needs a newer C++ library than the one that MLX would load.
import tiny

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load_model, quantize_model, save_config, save_model

# Each has its type, whether it is DoRA, and the layers to adapt, which by default are all those of the blocks.
CASES = [
    *((model_type, False, None) for model_type in "llama qwen3 gemma3_text phi3 qwen3_moe mixtral qwen3_next".split()),
    ("llama", True, None),
    ("gemma2", False, ["model.embed_tokens", "self_attn.q_proj"]),
    ("gemma2", True, ["model.embed_tokens"]),
]
# mlx-lm reads these, which transformers no longer saves.
OLDER_SETTINGS = {
    "rope_theta": 10000.0, "partial_rotary_factor": 1.0, "num_experts": 4, "head_dim": 16,
    "sliding_window_pattern": 2, "full_attention_interval": 2,
}
IDS = mx.array([[5, 17, 33, 8, 61, 12]])


def check(folder, model_type, is_dora, keys, storage):
    base = folder / "base"
    original = tiny.make(model_type, tiny.tiny_settings(model_type, 64, 128)).float()
    original.save_pretrained(base)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps({**OLDER_SETTINGS, **config}))
    model, config = load_model(base)
    if storage != "transformers":
        base = folder / "converted"
        if storage == "quantized":
            model, config = quantize_model(model, config, 32, 4)
        save_model(base, model)
        save_config(config, base / "config.json")

    parameters = {"rank": 4, "scale": 3.0, "dropout": 0.0, **({"keys": keys} if keys else {})}
    model.freeze()
    linear_to_lora_layers(model, 2, parameters, use_dora=is_dora)
    trained = {name: value + 0.05 * mx.random.normal(value.shape) for name, value in tree_flatten(model.trainable_parameters())}
    model.load_weights(list(trained.items()), strict=False)
    adapter = folder / "adapter"
    adapter.mkdir()
    mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
    settings = {"fine_tune_type": "dora" if is_dora else "lora", "num_layers": 2, "lora_parameters": parameters}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    command = [*json.loads(sys.argv[1]), "merge", base, "--lora", adapter, "-o", f"{folder}/out/"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    wanted = model(IDS)
    merged, _ = load_model(folder / "out")
    error = float(mx.linalg.norm(merged(IDS) - wanted) / mx.linalg.norm(wanted))
    assert error < 1e-3, f"its outputs are off by {error:.3g}"


faults = []
for index, (each, storage) in enumerate(itertools.product(CASES, ["transformers", "converted", "quantized"])):
    # mlx-lm gives DoRA on quantized embeddings the width of the packed codes.
    if each[1] and each[2] and storage == "quantized":
        continue
    try:
        check(Path(str(index)).resolve(), *each, storage)
    except Exception as error:
        faults.append(f"{each} {storage}: {error!r}"[:400])
print(json.dumps(faults))

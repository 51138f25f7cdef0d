"""Writes tiny models as GGUF with the command, and compares llama.cpp's logits with those of transformers.

Its arguments are the command as JSON, the path of llama-debug, a tokenizer's folder, and a regular expression that
chooses cases. It prints one line of JSON.
"""
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1")
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../tools/architectures"))
warnings.filterwarnings("ignore")
import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
COMMAND, LLAMA_DEBUG, TOKENIZER, CHOSEN = json.loads(sys.argv[1]), *sys.argv[2:]
# Longer than the windows and the original context lengths below.
PROMPT = " ".join(f"Line {number} has {number * 37} words." for number in range(12))
SHORT = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, **SHORT}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5, **SHORT}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8}
GEMMA = {"num_hidden_layers": 7, "sliding_window": 16}
SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}}


def tensorfile(*args):
    done = subprocess.run([*COMMAND, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def make(model_type, changes):
    settings = tiny.tiny_settings(model_type, 128, 96)
    text = settings.get("text_config") or settings
    for key in ("layer_types", "no_rope_layers"):
        text.pop(key, None)
    text.update({"vocab_size": 49152, "num_key_value_heads": 2, **changes})
    model = tiny.make(model_type, settings)
    for name, parameter in model.named_parameters():
        # Sharp attention makes the logits depend on positions.
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
        elif re.search("[qk]_proj|qkv|router|gate.weight", name):
            parameter.data *= 3
    return model


def with_older_settings(folder):
    """Spells RoPE as transformers 4 did."""
    with open(f"{folder}/config.json") as file:
        config = json.load(file)
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    if "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text.update(rope_theta=rope.pop("rope_theta"), rope_scaling={"type": rope.pop("rope_type"), **rope})
    with open(f"{folder}/config.json", "w") as file:
        json.dump(config, file)


def with_mxfp4(folder, model):
    """Gives gpt-oss random experts in MXFP4, and `model` their values."""
    tensors = load_file(f"{folder}/model.safetensors")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(0, 16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        scales = torch.randint(119, 123, codes.shape[:3], dtype=torch.uint8)
        values = torch.cat([levels, -levels])[codes.long()] * 2.0 ** (scales[..., None].float() - 127)
        model.get_parameter(name).data = values.flatten(2).transpose(1, 2).contiguous().bfloat16()
        tensors |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


def case(model_type, *, older=False, stacked=False, mxfp4=False, lora=None, quantized=None, split=False, tolerance=0.01, **changes):
    def check(folder):
        model = make(model_type, changes)
        base, output = f"{folder}/base", f"{folder}/model.gguf"
        model.save_pretrained(base, save_original_format=not stacked)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(f"{TOKENIZER}/{name}", base)
        if older:
            with_older_settings(base)
        if mxfp4:
            with_mxfp4(base, model)
        # A new model has frequencies of RoPE that were never rounded to BF16.
        weights = model.state_dict()
        model = type(model)(model.config).float()
        model.load_state_dict(weights)
        if quantized:
            tensorfile("quantize", base, "--scheme", quantized, "-o", f"{folder}/quantized/")
            base = f"{folder}/quantized"
            tensorfile("cast", base, "--dequantize", "--dtype", "F32", "-o", f"{folder}/decoded/")
            model = type(model).from_pretrained(f"{folder}/decoded")
        model = model.float().eval()
        job = ["convert", base]
        if lora:
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, lora_alpha=1, **lora))
            adapted.save_pretrained(f"{folder}/adapter")
            job = ["merge", base, "--lora", f"{folder}/adapter"]
        tensorfile(*job, "--scheme", "F16", "-o", output, *(["--max-shard-size", "200KB"] if split else []))
        if mxfp4:
            report = subprocess.run([*COMMAND, "inspect", output], capture_output=True, text=True).stdout
            assert "MXFP4" in report, "its experts were decoded"

        [first] = glob.glob(f"{folder}/model-00001-of-*.gguf") if split else [output]
        options = ["-c", "512", "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--logits-output-dir", f"{folder}/logits"]
        done = subprocess.run([LLAMA_DEBUG, "-m", first, "-p", PROMPT, "--save-logits", *options], capture_output=True)
        assert done.returncode == 0, re.findall(rb".*(?:error|ASSERT).*", done.stderr)[:1]
        [tokens] = glob.glob(f"{folder}/logits/*-tokens.bin")
        ids = torch.from_numpy(np.fromfile(tokens, np.int32)).long()
        logits = torch.from_numpy(np.fromfile(tokens.replace("-tokens", ""), np.float32))
        with torch.no_grad():
            wanted = model(input_ids=ids[None]).logits[0, -1]
        error = float((logits - wanted).norm() / wanted.norm())
        assert error < tolerance, f"its logits are off by {error:.3g}"

    return check


CASES = {
    "llama": case("llama", rope_parameters=LLAMA3, tie_word_embeddings=True),
    "llama with biases and wide heads": case("llama", attention_bias=True, mlp_bias=True, head_dim=64),
    "llama, linear": case("llama", older=True, rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e3}),
    "llama, dynamic": case("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e3}),
    "llama in parts": case("llama", split=True),
    "llama with a LoRA": case("llama", tie_word_embeddings=True, lora={"target_modules": ["q_proj", "k_proj", "embed_tokens"]}),
    "llama from INT4": case("llama", quantized="W4A16", lora={"target_modules": "all-linear"}),
    "smollm3": case("smollm3", num_hidden_layers=5),
    "mistral": case("mistral"),
    "mixtral": case("mixtral"),
    "mixtral, stacked": case("mixtral", stacked=True, lora={"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "qwen2, YaRN": case("qwen2", older=True, rope_parameters=YARN),
    "qwen3": case("qwen3", head_dim=64),
    "qwen3, YaRN with its own attention": case("qwen3", rope_parameters={**YARN, "attention_factor": 1.5}),
    "qwen3, YaRN with mscale": case("qwen3", rope_parameters={**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}),
    "qwen3_moe": case("qwen3_moe", norm_topk_prob=True),
    "qwen3_moe from FP8": case("qwen3_moe", norm_topk_prob=True, quantized="FP8_DYNAMIC"),
    "gemma3_text with another scale": case("gemma3_text", query_pre_attn_scalar=96, final_logit_softcapping=2.0, **GEMMA),
    "gemma3_text of 62 blocks": case("gemma3_text", num_hidden_layers=62, head_dim=64, query_pre_attn_scalar=32),
    "gemma3_text with no window": case("gemma3_text", layer_types=["full_attention"] * 2, sliding_window=16),
    "gemma3": case("gemma3", older=True, **GEMMA, rope_parameters={
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
    }),
    "phi3": case("phi3"),
    "phi3, long": case("phi3", rope_parameters={**LONG, **SHORT}, tie_word_embeddings=True, **SHORT),
    "gpt_oss": case("gpt_oss", sliding_window=16, tie_word_embeddings=True, rope_parameters=YARN),
    # llama.cpp rounds the inputs of quantized layers to 8 bits.
    "gpt_oss in MXFP4": case("gpt_oss", mxfp4=True, rope_parameters=YARN, tolerance=0.03),
    "gpt_oss in MXFP4 with a LoRA": case("gpt_oss", mxfp4=True, rope_parameters=YARN, lora={"target_modules": ["q_proj"]}, tolerance=0.03),
    "llava": case("llava"),
    "mistral3": case("mistral3"),
    "idefics3": case("idefics3"),
    "qwen2_5_vl": case("qwen2_5_vl", **SECTIONS),
    "qwen3_vl": case("qwen3_vl", num_hidden_layers=4, **SECTIONS),
    "qwen3_vl_moe": case("qwen3_vl_moe", num_hidden_layers=4, **SECTIONS),
}

faults = []
for index, name in enumerate(CASES):
    try:
        if re.search(CHOSEN, name):
            CASES[name](os.path.abspath(str(index)))
    except Exception as error:
        faults.append(f"{name}: {error!r}"[:400])
print(json.dumps(faults))

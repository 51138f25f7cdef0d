"""Tiny models that ModelOpt and auto-round have quantized and exported themselves.

exports.py modelopt|auto-round FOLDER: writes each as a folder, and beside it the logits of the model that it stands for.
exports.py compare FOLDER: loads each `NAME.decoded` in transformers, and prints the relative error of its logits as JSON.
"""
import copy
import glob
import json
import os
import sys

import torch
import transformers
from safetensors.torch import load_file, save_file

JOB, FOLDER = sys.argv[1:]
TOKENS = (torch.arange(48) * 7 % 64).reshape(2, 24)
SIZES = dict(vocab_size=64, hidden_size=128, intermediate_size=384, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, head_dim=64)
OWN_SIZES = {
    "llama": {},
    "gpt2": {},
    "llama4_text": dict(num_local_experts=3, num_experts_per_tok=3, intermediate_size_mlp=384),
    "gpt_oss": dict(num_local_experts=3, num_experts_per_tok=3),
    "qwen3_moe": dict(num_experts=3, num_experts_per_tok=3, moe_intermediate_size=384),
}


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **OWN_SIZES[kind], pad_token_id=0, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    # Weights large enough that every layer shows in the logits, and uneven enough that no two scales are alike.
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.data = torch.randn_like(weight) * 0.05 * (0.5 + torch.rand(*weight.shape[:-1], 1))
    return model


@torch.no_grad()
def expect(name, model):
    save_file({"logits": model(TOKENS).logits.float()}, f"{FOLDER}/{name}.expected")


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    dense = """INT8_SMOOTHQUANT INT8_WEIGHT_ONLY FP8_DEFAULT FP8_PER_CHANNEL_PER_TOKEN FP8_2D_BLOCKWISE_WEIGHT_ONLY INT4_AWQ
        W4A8_AWQ_BETA MXFP8_DEFAULT MXFP4_DEFAULT NVFP4_DEFAULT W4A8_NVFP4_FP8""".split()
    stacked = ["FP8_DEFAULT", "NVFP4_DEFAULT", "MXFP4_DEFAULT"]
    for kind, presets in [("llama", dense), ("llama4_text", stacked), ("gpt_oss", stacked), ("qwen3_moe", stacked[:2])]:
        for index, preset in enumerate(presets):
            name, model = f"{kind}-{preset}", tiny(kind)
            expect(name, model)
            config = copy.deepcopy(getattr(mtq, f"{preset}_CFG"))
            cache = [mtq.FP8_KV_CFG, mtq.FP8_AFFINE_KV_CFG, None][index % 3]
            if cache:
                config["quant_cfg"] += cache["quant_cfg"]
            mtq.quantize(model, config, lambda model: model(TOKENS))
            export_hf_checkpoint(model, export_dir=f"{FOLDER}/{name}")
            if index % 2:
                # Older versions wrote only hf_quant_config.json.
                path = f"{FOLDER}/{name}/config.json"
                with open(path) as file:
                    stored = json.load(file)
                del stored["quantization_config"]
                with open(path, "w") as file:
                    json.dump(stored, file)


def auto_round():
    from auto_round import AutoRound
    from tokenizers import Tokenizer, models

    # It makes a folder for its own work where it is run.
    os.chdir(FOLDER)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({str(i): i for i in range(64)}, "0")))
    mixed = {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}, "model.layers.0.self_attn.q_proj": {"bits": 3}}
    cases = [
        *((f"W{bits}A16", "auto_round", dict(sym=sym, group_size=32)) for bits in (2, 3) for sym in (True, False)),
        *((f"W{bits}A16", "auto_round", {}) for bits in (4, 8)),
        ("W4A16", "auto_round", dict(layer_config=mixed)),
        ("W4A16", "auto_round", dict(bits=5, sym=False)),
        ("W4A16", "auto_round", dict(bits=6, sym=False)),
        ("W4A16", "auto_round:gptqmodel", dict(sym=False)),
        ("W3A16", "auto_gptq", {}),
        *((scheme, "auto_round", {}) for scheme in ("MXFP4", "MXFP8", "NVFP4", "FPW8A16")),
    ]
    for index, (scheme, packing, options) in enumerate([*cases, cases[0]]):
        name, kind = f"{index}-{scheme}", "llama" if index < len(cases) else "gpt2"
        job = AutoRound(tiny(kind), tokenizer, scheme=scheme, iters=0, disable_opt_rtn=True, device_map="cpu", dataset=[TOKENS], seqlen=24, nsamples=2, **options)
        model, _ = job.quantize()
        # The weights are now the rounded values, in BF16.
        plain = tiny(kind)
        plain.load_state_dict({key.replace(".orig_layer", ""): value for key, value in model.state_dict().items()}, strict=False)
        job.save_quantized(f"{FOLDER}/{name}", format=packing)
        expect(name, plain)


@torch.no_grad()
def compare():
    errors = {}
    for path in glob.glob(f"{FOLDER}/*.decoded"):
        name = os.path.basename(path).removesuffix(".decoded")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(path, output_loading_info=True)
        assert not any(report.values()), (name, report)
        expected = load_file(f"{FOLDER}/{name}.expected")["logits"]
        errors[name] = float((model(TOKENS).logits - expected).norm() / expected.norm())
    print(json.dumps(errors))


{"modelopt": modelopt, "auto-round": auto_round, "compare": compare}[JOB]()

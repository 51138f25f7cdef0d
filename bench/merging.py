"""merging.py KIND SOURCE TARGET [ARGUMENT...]: the inputs and the peers of the jobs that merge adapters.

With the ARGUMENT `imports`, a peer only imports what it needs.
"""

import os
import re
import sys

import torch
from safetensors.torch import load_file, save_file

kind, source, target, *rest = sys.argv[1:]
torch.manual_seed(0)
RANK = 16
QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_hidden_layers": 2, "head_dim": 128}
# The first three have the layers of Qwen3-30B-A3B and, with fewer experts, of gpt-oss-20b.
MIXTURES = {
    "apart": QWEN,
    "stacked": QWEN,
    "transposed": {"model_type": "gpt_oss", "num_local_experts": 24, "num_hidden_layers": 2},
    "small": QWEN | {"hidden_size": 1024, "moe_intermediate_size": 256, "num_experts": 256, "num_hidden_layers": 6, "num_attention_heads": 8},
}
HIDDEN = 3072


def weights(shapes):
    """Tensors of these shapes, filled with the values of the source's largest."""
    values = max(load_file(source).values(), key=torch.numel).flatten()
    counts = {name: torch.Size(shape).numel() for name, shape in shapes.items()}
    return {name: torch.cat([values] * (count // len(values)) + [values[: count % len(values)]]).view(shapes[name]) for name, count in counts.items()}


def noise(*shape):
    return (torch.randn(shape) * 0.02).bfloat16()


def empty_model(config):
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def flux_layers():
    """The outputs and inputs of each linear layer of a Flux with two double and four single blocks."""
    h = HIDDEN
    layers = {"img_in": (h, 64), "txt_in": (h, 4096), "final_layer.linear": (64, h), "final_layer.adaLN_modulation.1": (2 * h, h)}
    for name, inputs in {"time_in": 256, "vector_in": 768}.items():
        layers |= {f"{name}.in_layer": (h, inputs), f"{name}.out_layer": (h, h)}
    double = {"mod.lin": (6 * h, h), "attn.qkv": (3 * h, h), "attn.proj": (h, h), "mlp.0": (4 * h, h), "mlp.2": (h, 4 * h)}
    single = {"linear1": (7 * h, h), "linear2": (h, 5 * h), "modulation.lin": (3 * h, h)}
    layers |= {f"double_blocks.{i}.{side}_{name}": shape for i in range(2) for side in ("img", "txt") for name, shape in double.items()}
    return layers | {f"single_blocks.{i}.{name}": shape for i in range(4) for name, shape in single.items()}


def diffusers_layers():
    """The same for the layers of its blocks as diffusers has them, with q, k and v apart."""
    h = HIDDEN
    double = {f"attn.{name}": (h, h) for name in ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", "to_out.0", "to_add_out")}
    for side in ("", "_context"):
        double |= {f"norm1{side}.linear": (6 * h, h), f"ff{side}.net.0.proj": (4 * h, h), f"ff{side}.net.2": (h, 4 * h)}
    single = {f"attn.to_{name}": (h, h) for name in "qkv"} | {"proj_mlp": (4 * h, h), "proj_out": (h, 5 * h), "norm.linear": (3 * h, h)}
    layers = {f"transformer_blocks.{i}.{name}": shape for i in range(2) for name, shape in double.items()}
    return layers | {f"single_transformer_blocks.{i}.{name}": shape for i in range(4) for name, shape in single.items()}


def lycoris_tensors(method, outputs, inputs):
    if method == "LoHa":
        return {f"hada_w{i}_{side}": noise(*shape) for i in (1, 2) for side, shape in {"a": (outputs, RANK), "b": (RANK, inputs)}.items()}
    if method == "LoKr":
        return {"lokr_w1": noise(8, 8), "lokr_w2_a": noise(outputs // 8, RANK), "lokr_w2_b": noise(RANK, inputs // 8)}
    if method == "full-LoKr":
        return {"lokr_w1": noise(8, 8), "lokr_w2": noise(outputs // 8, inputs // 8)}
    return {"lora_up.weight": noise(outputs, RANK), "lora_down.weight": noise(RANK, inputs), "dora_scale": torch.ones(1, inputs)}


if kind == "moe":
    from transformers import AutoConfig

    config = AutoConfig.for_model(**MIXTURES[rest[0]], vocab_size=4096, dtype="bfloat16")
    model = empty_model(config)
    model.load_state_dict(weights({name: tensor.shape for name, tensor in model.state_dict().items()}), assign=True)
    model.save_pretrained(target, save_original_format=rest[0] != "stacked")
elif kind == "moe-adapter":
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
    from transformers import AutoConfig

    modules = [f"{name}_proj" for name in "qkvo"]
    config = LoraConfig(r=RANK, target_modules=modules, target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    model = get_peft_model(empty_model(AutoConfig.from_pretrained(source)), config)
    model.peft_config["default"].save_pretrained(target)
    factors = get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({name: noise(*tensor.shape).float() for name, tensor in factors.items()}, f"{target}/adapter_model.safetensors")
elif kind == "flux":
    shapes = {}
    for layer, shape in flux_layers().items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
        if re.search("qkv|linear1", layer):
            shapes |= {f"{layer.rpartition('.')[0]}.norm.{name}_norm.scale": (128,) for name in ("query", "key")}
    save_file(weights(shapes), target)
elif kind == "flux-adapter" and rest[0] == "LoRA":
    tensors = {}
    for layer, (outputs, inputs) in diffusers_layers().items():
        tensors |= {f"transformer.{layer}.lora_A.weight": noise(RANK, inputs), f"transformer.{layer}.lora_B.weight": noise(outputs, RANK)}
    save_file(tensors, target)
elif kind == "flux-adapter":
    layers = {"lora_unet_" + layer.replace(".", "_"): shape for layer, shape in flux_layers().items() if "blocks" in layer}
    save_file({f"{layer}.{role}": tensor for layer, shape in layers.items() for role, tensor in lycoris_tensors(rest[0], *shape).items()}, target)
elif kind == "PEFT":
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    if rest != ["imports"]:
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), rest[0]).merge_and_unload().save_pretrained(target)
else:
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import comfy.sd

    if rest != ["imports"]:
        base = comfy.sd.load_diffusion_model(source, model_options={"dtype": torch.bfloat16})
        patched, _ = comfy.sd.load_lora_for_models(base, None, load_file(rest[0]), 1, 0)
        assert len(patched.patches) == sum("blocks" in layer for layer in flux_layers())
        save_file(patched.patch_model().diffusion_model.state_dict(), target)
os.sync()

"""Tiny image models with random weights: ComfyUI's, and the same converted by diffusers. The job is in argv."""
import inspect
import json
import logging
import os
import subprocess
import sys
import warnings

JOB = json.loads(sys.argv[1])
os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1")
warnings.filterwarnings("ignore")
sys.path.insert(0, JOB["checkout"])
sys.argv[1:] = ["--cpu", "--fp32-unet", "--fp32-text-enc"]
import comfy.options

comfy.options.enable_args_parsing()
import comfy.ops
import diffusers
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan.model import WanModel
from diffusers.loaders import single_file_utils as converters

torch.manual_seed(0)
torch.set_grad_enabled(False)
OPS = dict(operations=comfy.ops.disable_weight_init, dtype=torch.float32, device="cpu")
CHECKPOINT = "model.diffusion_model."


def tensorfile(*args):
    done = subprocess.run([*JOB["command"], *args, "--force"], capture_output=True, text=True)
    assert done.returncode == 0, f"{args}: {done.stderr}"


def prefixed(prefix, tensors):
    return {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}


def within(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def randomized(model):
    """Weights that keep the activations near 1."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(std=tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)
            if tensor.ndim == 1 and not name.endswith("bias"):
                tensor += 1
    return model.eval()


def distance(got, wanted):
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


def unet(attention, width=32, context=24, linear=False, labels=None):
    """`attention` has the number of transformer blocks for each level."""
    settings = dict(
        image_size=8, in_channels=4, out_channels=4, model_channels=width, num_heads=8, legacy=False,
        num_res_blocks=[2] * len(attention), channel_mult=[1] * len(attention), use_spatial_transformer=True,
        context_dim=context, use_linear_in_transformer=linear, transformer_depth_middle=1,
        transformer_depth=[depth for depth in attention for _ in range(2)],
        transformer_depth_output=[depth for depth in attention for _ in range(3)],
        adm_in_channels=labels, num_classes=labels and "sequential",
    )  # fmt: skip
    if width == 32:
        settings["channel_mult"] = [1] + [2] * (len(attention) - 1)
    theirs = lambda: diffusers.UNet2DConditionModel(
        block_out_channels=[width * factor for factor in settings["channel_mult"]],
        down_block_types=["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in attention],
        up_block_types=["CrossAttnUpBlock2D" if depth else "UpBlock2D" for depth in reversed(attention)],
        transformer_layers_per_block=[depth or 1 for depth in attention], cross_attention_dim=context,
        use_linear_projection=linear, addition_embed_type=labels and "text_time", addition_time_embed_dim=labels and 2,
        projection_class_embeddings_input_dim=labels,
    )  # fmt: skip
    convert = lambda tensors, config: converters.convert_ldm_unet_checkpoint(prefixed(CHECKPOINT, tensors), config)
    return UNetModel(**settings, **OPS), theirs, convert


def flux(width=128, second=False):
    heads = width // 128
    shared = dict(hidden_size=width, num_heads=heads, depth=2, depth_single_blocks=2, context_in_dim=256, theta=10000)
    sizes = dict(num_layers=2, num_single_layers=2, num_attention_heads=heads, joint_attention_dim=256)
    if second:
        own = dict(global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False, txt_ids_dims=[3])
        native = Flux(
            in_channels=128, out_channels=128, vec_in_dim=None, mlp_ratio=3.0, axes_dim=[32] * 4, patch_size=1,
            guidance_embed=True, **own, **shared, **OPS,
        )  # fmt: skip
        convert = converters.convert_flux2_transformer_checkpoint_to_diffusers
        return native, lambda: diffusers.Flux2Transformer2DModel(**sizes), lambda tensors, _: convert(tensors)
    native = Flux(
        in_channels=16, out_channels=16, vec_in_dim=768, mlp_ratio=4.0, axes_dim=[16, 56, 56], patch_size=2,
        qkv_bias=True, guidance_embed=True, txt_ids_dims=[], **shared, **OPS,
    )  # fmt: skip
    # The converter has the real model's width written into it.
    converter = converters.convert_flux_transformer_checkpoint_to_diffusers
    scope = dict(vars(converters))
    exec(inspect.getsource(converter).replace("3072", str(width)), scope)

    def convert(tensors, _):
        scales = {name.replace("_norm.weight", "_norm.scale"): tensor for name, tensor in tensors.items()}
        return scope[converter.__name__](scales)

    return native, lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True, **sizes), convert


def sd3():
    context = dict(target="torch.nn.Linear", params=dict(in_features=24, out_features=128))
    native = MMDiT(
        input_size=None, in_channels=16, depth=2, adm_in_channels=40, context_embedder_config=context, qk_norm="rms",
        num_patches=16, pos_embed_max_size=4, x_block_self_attn_layers=[0], **OPS,
    )  # fmt: skip
    theirs = lambda: diffusers.SD3Transformer2DModel(
        sample_size=8, num_layers=2, num_attention_heads=2, joint_attention_dim=24, caption_projection_dim=128,
        pooled_projection_dim=40, pos_embed_max_size=4, dual_attention_layers=(0,), qk_norm="rms_norm",
    )  # fmt: skip
    return native, theirs, lambda tensors, _: converters.convert_sd3_transformer_checkpoint_to_diffusers(tensors)


def wan(width=128, kind="i2v"):
    native = WanModel(model_type=kind, dim=width, ffn_dim=2 * width, num_heads=width // 128, num_layers=2, **OPS)
    theirs = lambda: diffusers.WanTransformer3DModel(
        num_attention_heads=width // 128, ffn_dim=2 * width, num_layers=2, image_dim=1280, added_kv_proj_dim=width
    )
    return native, theirs, lambda tensors, _: converters.convert_wan_transformer_to_diffusers(tensors)


def qwen(heads=1, blocks=2):
    sizes = dict(num_layers=blocks, num_attention_heads=heads)
    native = QwenImageTransformer2DModel(**sizes, **OPS)
    return native, lambda: diffusers.QwenImageTransformer2DModel(**sizes), lambda tensors, _: tensors


def z_image():
    sizes = dict(dim=384, n_layers=2, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=24, qk_norm=True)
    native = NextDiT(
        in_channels=16, axes_dims=[32, 48, 48], ffn_dim_multiplier=8 / 3, z_image_modulation=True,
        pad_tokens_multiple=32, **sizes, **OPS,
    )  # fmt: skip
    # diffusers always gives this layer the width that it has in the real model.
    native.t_embedder = type(native.t_embedder)(1024, output_size=256, **OPS)
    convert = converters.convert_z_image_transformer_checkpoint_to_diffusers
    return native, lambda: diffusers.ZImageTransformer2DModel(**sizes), lambda tensors, _: convert(tensors)


def run(scope):
    logging.disable(logging.INFO)
    scope[JOB["name"]](*JOB["args"])

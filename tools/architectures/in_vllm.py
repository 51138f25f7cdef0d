"""Builds a model with vLLM's own classes, and runs its `load_weights` on the CPU.

Kernels and process groups are stand-ins, and there is no forward pass.
"""
import glob
import importlib
import os
import re
import sys
from unittest import mock

os.environ.update(VLLM_LOGGING_LEVEL="CRITICAL", VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1")
import torch
from safetensors.torch import load_file
from vllm.platforms import current_platform

type(current_platform).check_and_update_config = classmethod(lambda *_: None)
from vllm.config import CacheConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state

group = mock.MagicMock(world_size=1, rank=0, rank_in_group=0, local_rank=0, is_first_rank=True, is_last_rank=True, ranks=[0])
group.device_group.size.return_value, group.device_group.rank.return_value = 1, 0
for name in "_WORLD _TP _PP _DP _EP _DCP _PCP _EPLB".split():
    setattr(parallel_state, name, group)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
registry._run_in_subprocess = lambda work: work()
importlib.import_module(f"{PACKAGE}.compressed_tensors").CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
for module in [module for name, module in sys.modules.items() if name.startswith(f"{PACKAGE}.schemes.")]:
    for name in filter(re.compile(r"(init|choose)_.*kernel").match, dir(module)):
        setattr(module, name, lambda *_, **__: mock.MagicMock(__name__="Kernel"))
for scheme, kind in {"wna16": "wna16", "w4a4_nvfp4": "nvfp4", "w8a8_int8": "int8"}.items():
    module = importlib.import_module(f"{PACKAGE}.compressed_tensors_moe.compressed_tensors_moe_{scheme}")
    setattr(module, f"select_{kind}_moe_backend", lambda *_, **__: (mock.MagicMock(), mock.MagicMock()))
mxfp4 = importlib.import_module("vllm.model_executor.layers.quantization.mxfp4")
mxfp4.select_mxfp4_moe_backend = lambda *_, **__: (mxfp4.Mxfp4MoeBackend.MARLIN, mock.MagicMock())
for name in ("gelu_new", "gelu_fast", "gelu_quick"):
    setattr(torch.ops._C, name, mock.MagicMock())

UNFILLED = 0x5A
# A weight-only scheme has nothing to put in these.
OPTIONAL = r"attn[\w.]*\.(?:[qkv]|prob)_(scale|zero_point)$|weight_shape|input_global_scale"


def is_registered(class_name):
    return class_name in registry._VLLM_MODELS


def as_published(name, tensor, model_type):
    """A tensor as published models have it and vLLM expects it, where transformers 5 saves it in another way."""
    if model_type == "qwen3_vl_moe" and ".experts." in name and tensor.ndim == 3:
        return name, tensor.transpose(1, 2)
    tower = r"^vision_tower\.(?=embeddings|encoder|head|post_layernorm|pre_layrnorm)"
    return re.sub(tower, "vision_tower.vision_model.", name), tensor


def check(folder):
    """Raises unless every parameter is filled."""
    model_config = ModelConfig(model=folder, skip_tokenizer_init=True, dtype="bfloat16", max_model_len=128, enforce_eager=True)
    config = VllmConfig(model_config=model_config, cache_config=CacheConfig(enable_prefix_caching=False))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
        parameters = {name: p.data for name, p in model.named_parameters() if p.numel() and p.is_contiguous()}
        for data in parameters.values():
            data.view(-1).view(torch.uint8).fill_(UNFILLED)
        tensors = (pair for file in glob.glob(f"{folder}/*.safetensors") for pair in load_file(file).items())
        model.load_weights(as_published(name, tensor, model_config.hf_config.model_type) for name, tensor in tensors)
    for name, data in parameters.items():
        is_unfilled = (data.view(-1).view(torch.uint8) == UNFILLED).all()
        assert not is_unfilled or re.search(OPTIONAL, name), f"{name} was never filled"
        assert not name.endswith(".weight_global_scale") or data.unique().numel() == 1, f"the parts of {name} differ"

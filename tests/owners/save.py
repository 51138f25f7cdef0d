"""Saves one small model as the real tools do, each with its own consolidation beside it.

Usage: python -m torch.distributed.run --standalone --nproc-per-node RANKS save.py FOLDER
"""
import os
import shutil
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCH_COMPILE_DISABLE="1")

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

FOLDER = sys.argv[1]


class Model(nn.Module):
    """Has sizes that no number of ranks divides, buffers, a frozen layer and a tied head."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(37, 11)
        self.frozen = nn.Linear(11, 13).requires_grad_(False)
        self.conv = nn.Conv1d(13, 11, 3, padding=1)
        self.norm = nn.LayerNorm(11)
        self.gain = nn.Parameter(torch.ones(1))
        self.head = nn.Linear(11, 37, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.randn(5, 3))

    def forward(self, tokens):
        hidden = self.conv(self.frozen(self.embed(tokens)).transpose(1, 2)).transpose(1, 2)
        return (self.head(self.norm(hidden)) * self.gain).float().square().mean()


def expect(name, make):
    """`make` runs on one rank, once all have saved."""
    dist.barrier()
    if dist.get_rank() == 0:
        save_file({key: value.detach().contiguous().clone() for key, value in make().items()}, f"{FOLDER}/{name}.safetensors")
    dist.barrier()


def flatten(tree, prefix=""):
    if isinstance(tree, torch.Tensor):
        return {prefix[:-1]: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else []
    return {name: value for key, item in items for name, value in flatten(item, f"{prefix}{key}.").items()}


def save_dcp(name, state):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(f"{FOLDER}/{name}", thread_count=2))

    def consolidate():
        dcp_to_torch_save(f"{FOLDER}/{name}", f"{FOLDER}/whole.pt")
        return flatten(torch.load(f"{FOLDER}/whole.pt", weights_only=False))

    expect(name, consolidate)


def save_dcp_safetensors(name, state):
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files

    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"{FOLDER}/{name}", save_distributed=True))

    def consolidate():
        os.makedirs(f"{FOLDER}/whole")
        consolidate_safetensors_files(f"{FOLDER}/{name}", f"{FOLDER}/whole", {key: 1 for key in state})
        tensors = {key: value.clone() for key, value in load_file(f"{FOLDER}/whole/model-00001-of-00001.safetensors").items()}
        shutil.rmtree(f"{FOLDER}/whole")
        return tensors

    expect(name, consolidate)


def save_by_rank(name, state):
    os.makedirs(f"{FOLDER}/{name}", exist_ok=True)
    torch.save(state, f"{FOLDER}/{name}/model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
    whole = {key: value.full_tensor() if isinstance(value, DTensor) else value for key, value in state.items()}
    expect(name, lambda: whole)


def save_torch():
    ranks = dist.get_world_size()
    mesh = init_device_mesh("cpu", (ranks,))
    model = fully_shard(Model(), mesh=mesh)
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad])
    weights, moments = get_state_dict(model, optimizer)
    save_dcp("dcp-trainer", {"model": weights, "optimizer": moments, "step": 7})

    torch.manual_seed(1)
    cut = lambda tensor, *placements, on=mesh: distribute_tensor(tensor, on, placements)
    state = {
        **weights,
        "columns": cut(torch.randn(6, 10).bfloat16(), Shard(1)),
        "inner": cut(torch.randn(2, 3, 7).half(), Shard(2)),
        "copy": cut(torch.arange(9), Replicate()),
        "scalar": torch.tensor(2.5),
    }
    if ranks == 4:
        grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        state["grid"] = cut(torch.randn(5, 7), Shard(0), Shard(1), on=grid)
        state["twice"] = cut(torch.randn(9, 3), Shard(0), Shard(0), on=grid)
        state["hybrid"] = cut(torch.randn(5, 7), Replicate(), Shard(0), on=grid)
        block = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8))
        parallelize_module(block, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        state.update({f"both.{key}": value for key, value in fully_shard(block, mesh=grid["dp"]).state_dict().items()})
    save_dcp("dcp", state)
    # This writer refuses tied tensors, and its consolidation fails on integers and loses scalars.
    save_dcp_safetensors("dcp-safetensors", {key: value for key, value in state.items() if key not in ("head.weight", "copy", "scalar")})
    save_by_rank("dtensor", state)


def save_zero(stage, bf16):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    model, name = Model(), f"zero{stage}{'-bf16' if bf16 else ''}"
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p for p in trained if (p.dim() > 1) == decays]} for decays in (True, False)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": bf16},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups, lr=0.01), config=config)
    engine.backward(engine(torch.randint(37, (2, 5))))
    engine.step()
    engine.save_checkpoint(f"{FOLDER}/{name}")
    # At stage 1, DeepSpeed's consolidation loses the frozen parameters, although they are saved.
    frozen = {key: value for key, value in model.named_parameters() if stage == 1 and not value.requires_grad}
    expect(name, lambda: {**frozen, **get_fp32_state_dict_from_zero_checkpoint(f"{FOLDER}/{name}")})


dist.init_process_group("gloo")
save_torch()
for stage in (1, 2, 3):
    for bf16 in (False, True):
        save_zero(stage, bf16)
dist.destroy_process_group()

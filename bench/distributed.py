"""distributed.py KIND SOURCE TARGET: saves the benchmark's distributed checkpoints, and consolidates them as their owners do.

`dcp`, `dcp-columns`, `zero2` and `zero3` run under torch.distributed.run.
"""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCH_COMPILE_DISABLE="1")

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

kind, source, target = sys.argv[1:]


def half_of(tensors):
    """About half of the tensors, so that they are as large in F32 as the model is in BF16."""
    layers = {name: tensor for name, tensor in tensors.items() if "layers" in name}
    return {name.replace(".", "_"): tensor for name, tensor in layers.items() if int(name.split(".")[2]) < 10}


if kind == "half":
    save_file({name: tensor.float() for name, tensor in half_of(load_file(source)).items()}, target)
elif kind == "dcp_to_torch_save":
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source, target)
    os.sync()
elif kind == "zero_to_fp32":
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(source, target, safe_serialization=True)
    os.sync()
elif kind.startswith("dcp"):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cut = lambda tensor: distribute_tensor(tensor, mesh, [Shard(tensor.dim() - 1 if kind == "dcp-columns" else 0)], src_data_rank=None)
    dcp.save({name: cut(tensor) for name, tensor in load_file(source).items()}, checkpoint_id=target)
else:
    import deepspeed

    dist.init_process_group("gloo")
    model = torch.nn.ParameterDict(half_of(load_file(source)))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": int(kind[-1])},
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
    engine.save_checkpoint(target)

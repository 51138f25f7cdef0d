"""scripts.py COMMAND INPUT OUTPUT: what people write instead of our commands. Each syncs its output, as we do."""

import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

command, source, target = sys.argv[1:]


def save(tensors, path, **metadata):
    save_file(tensors, path, {"format": "pt", **metadata})
    os.fsync(os.open(path, os.O_RDONLY))


if command == "cast":
    save({name: tensor.to(torch.float16) for name, tensor in load_file(source).items()}, target)
elif command.startswith("convert"):
    save({name: tensor.contiguous() for name, tensor in torch.load(source, mmap=command.endswith("mmap")).items()}, target)
elif command == "merge":
    save({name: tensor for shard in Path(source).glob("*.safetensors") for name, tensor in load_file(shard).items()}, target)
elif command == "meta":
    save(load_file(source), target, note="hello")
elif command == "shard":
    shards, used, limit = [{}], 0, os.path.getsize(source) // 4
    for name, tensor in load_file(source).items():
        if used and used + tensor.nbytes > limit:
            shards, used = shards + [{}], 0
        shards[-1][name] = tensor
        used += tensor.nbytes
    os.mkdir(target)
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for shard, file in zip(shards, files):
        save(shard, f"{target}/{file}")
    weight_map = {name: file for shard, file in zip(shards, files) for name in shard}
    Path(target, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
else:
    right = load_file(target)
    for name, tensor in load_file(source).items():
        distance = (tensor.float() - right[name].float()).abs()
        print(name, float(distance.max()), float(distance.mean()))

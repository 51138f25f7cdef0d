"""gpu_peers.py LOADER PATH DEVICE: one timed load, by the protocol in measure.ts. The context starts before the clock."""

import json
import os
import re
import sys
import time
import zlib

import torch
from safetensors.torch import load_file

loader, path, device = sys.argv[1:]
finish = torch.cuda.synchronize if device != "cpu" else lambda: None


def pinned():
    size, total = 1 << 28, os.path.getsize(path)
    source, target = torch.ones(size, dtype=torch.uint8, pin_memory=device != "cpu"), torch.ones(size, dtype=torch.uint8, device=device)

    def load():
        for done in range(0, total, size):
            target[:total - done].copy_(source[:total - done], non_blocking=True)

    return load


def fastsafetensors():
    from fastsafetensors import fastsafe_open

    def load():
        global opened
        opened = fastsafe_open([path], device=device, nogds=True)
        return {name: opened.get_tensor(name) for name in opened.keys()}

    return load


def runai():
    from runai_model_streamer import SafetensorsStreamer

    def load():
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(path)
            return {name: tensor.to(device, copy=True) for name, tensor in streamer.get_tensors()}

    return load


def instanttensor():
    from instanttensor import safe_open

    def load():
        with safe_open(path, framework="pt", device=torch.device(device).index) as file:
            return dict(file.tensors())

    return load


def anonymous():
    with open("/proc/self/status") as file:
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", file.read())[1])


load = {
    "torch": lambda: lambda: torch.load(path, map_location=device),
    "reference": lambda: lambda: load_file(path, device=device),
    "mapping": lambda: lambda: {name: tensor.to(device, copy=True) for name, tensor in load_file(path).items()},
    "pinned": pinned,
    "fastsafetensors": fastsafetensors,
    "runai": runai,
    "instanttensor": instanttensor,
}[loader]()
torch.ones(1, device=device)
finish()

print(json.dumps({"anonymous": anonymous()}), flush=True)
check = input() == "check"
start = time.perf_counter()
tensors = load()
finish()
print(json.dumps({"ms": (time.perf_counter() - start) * 1e3, "anonymous": anonymous()}), flush=True)
if check and tensors:
    print(json.dumps({"digest": sum(zlib.crc32(t.cpu().reshape(-1).view(torch.uint8).numpy()) for t in tensors.values())}), flush=True)
os._exit(0)

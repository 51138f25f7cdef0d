"""peers.py WORK LOADER PATH [ARGUMENT]: one timed job, by the protocol in measure.ts."""

import json
import os
import pickle
import re
import statistics
import sys
import time
import zlib

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

work, loader, path, *rest = sys.argv[1:]
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


def files():
    with open(f"{path}/model.safetensors.index.json") as index:
        return [f"{path}/{name}" for name in set(json.load(index)["weight_map"].values())]


def unpickle():
    with open(path, "rb") as file:
        return {name: torch.from_numpy(array) for name, array in pickle.load(file).items()}


load = {
    "torch": lambda: torch.load(path),
    "torch-mmap": lambda: torch.load(path, mmap=True),
    "pickle": unpickle,
    "mmap": lambda: {name: tensor for file in files() for name, tensor in load_file(file).items()} if path.endswith(".shards") else load_file(path),
    "pread": lambda: load_file(path, backend="pread"),
}[loader]


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def crc(tensors):
    return sum(zlib.crc32(raw(tensor).numpy()) for tensor in tensors.values())


def names(path=path):
    if path.endswith(".shards"):
        return [name for file in files() for name in names(file)]
    with safe_open(path, "pt") as file:
        return file.keys()


def touch():
    tensors = load()
    return tensors, sum(int(raw(tensor).numpy()[::4096].sum()) for tensor in tensors.values())


def read():
    return {name: tensor.clone() for name, tensor in load().items()} if "mmap" in loader else load()


def save(tensors):
    (torch.save if rest[1] == "torch" else save_file)(tensors, rest[0])
    os.fsync(os.open(rest[0], os.O_RDONLY))


def rank():
    axis, share = int(rest[0]), {}
    with safe_open(path, "pt") as file:
        for name in file.keys():
            part = file.get_slice(name)
            shape = part.get_shape()
            bounds = (share_index * (shape[axis] // 4) + min(share_index, shape[axis] % 4) for share_index in (1, 2))
            cut = (slice(None),) * axis + (slice(*bounds),) if axis < len(shape) else slice(None)
            share[name] = part[cut].clone(memory_format=torch.contiguous_format)
    return share


def take():
    table = load()[rest[0]]
    rows = torch.tensor([[(batch * 1000 + i) * 2654435761 % len(table) for i in range(int(rest[1]))] for batch in range(64)])
    batches = list(rows)
    return lambda call: {"rows": table[batches[call % 64]].float()}


def stats():
    return [(torch.aminmax(tensor), torch.std_mean(tensor)) for tensor in load().values()]


def once(job, digest):
    start = time.perf_counter()
    result = job()
    return (time.perf_counter() - start) * 1e3, lambda: digest(result)


def repeated(job, digest):
    times, end = [], time.perf_counter() + 1
    while time.perf_counter() < end or len(times) < 5:
        times.append(once(lambda: job(len(times)), digest)[0])
    return statistics.median(times), lambda: digest(job(0))


def anonymous():
    with open("/proc/self/status") as file:
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", file.read())[1])


def saved_crc(_):
    return crc(torch.load(rest[0], mmap=True) if rest[1] == "torch" else load_file(rest[0]))


prepared = load() if work == "save" and rest[2] == "mapped" else read() if work == "save" else take() if work == "take" else None
WORKS = {
    "list": lambda: once(names, len),
    "list-again": lambda: repeated(lambda _: names(), len),
    "views": lambda: once(load, crc),
    "views-again": lambda: repeated(lambda _: load(), len),
    "touch": lambda: once(touch, lambda result: result[1]),
    "read": lambda: once(read, crc),
    "read-again": lambda: repeated(lambda _: read(), crc),
    "save": lambda: once(lambda: save(prepared), saved_crc),
    "cast": lambda: once(lambda: {name: tensor.to(DTYPES[rest[0]]) for name, tensor in load().items()}, crc),
    "rank": lambda: once(rank, crc),
    "take": lambda: repeated(prepared, crc),
    "stats": lambda: once(stats, lambda rows: max(float(extremes.max) for extremes, _ in rows)),
}

print(json.dumps({"anonymous": anonymous()}), flush=True)
check = input() == "check"
ms, digest = WORKS[work]()
print(json.dumps({"ms": ms, "anonymous": anonymous()}), flush=True)
if check:
    print(json.dumps({"digest": digest()}), flush=True)
os._exit(0)

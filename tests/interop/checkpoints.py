"""checkpoints.py FUNCTION FOLDER: has PyTorch and NumPy write checkpoints, and prints what each should convert to."""

import argparse
import collections
import hashlib
import json
import pickle
import random
import sys
import zipfile

import numpy as np
import torch

DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int64: "I64",
    torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8", torch.bool: "BOOL", torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.uint16: "U16",
}
Pair = collections.namedtuple("Pair", "left right")
random.seed(20270101)
torch.manual_seed(20270101)


def describe(tensors):
    def one(value):
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C"))
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach().resolve_conj().resolve_neg())
        return [DTYPES[dense.dtype], list(dense.shape), hashlib.sha256(dense.reshape(-1).view(torch.uint8).numpy()).hexdigest()]

    return {name: one(value) for name, value in tensors.items()}


def random_view(dtypes):
    tensor = (torch.randn([random.choice([0, 1, 2, 3, 5, 8, 21, 70]) for _ in range(random.randint(0, 3))]) * 50).to(random.choice(dtypes))
    if tensor.is_complex():
        tensor = tensor * (1 + 2j)
    for _ in range(random.randint(0, 3)):
        axes = list(range(tensor.dim()))
        step = random.choice(["permute", "slice", "expand", "select", "unfold", "conj", "imag"])
        if step == "permute":
            tensor = tensor.permute(random.sample(axes, len(axes)))
        elif step == "slice":
            tensor = tensor[tuple(slice(random.randint(0, 1), None, random.randint(1, 3)) for _ in axes)]
        elif step == "expand":
            tensor = tensor.unsqueeze(-1).expand(*tensor.shape, 3).movedim(-1, random.randint(0, len(axes)))
        elif step == "select" and axes and tensor.shape[-1]:
            tensor = tensor[..., -1]
        elif step == "unfold" and axes and tensor.shape[0] > 1:
            tensor = tensor.unfold(0, 2, 1)
        elif tensor.is_complex():
            tensor = tensor.conj() if step == "conj" else tensor.conj().imag
    return torch.nn.Parameter(tensor) if tensor.dtype == torch.float32 and random.random() < 0.3 else tensor


def random_array():
    array = random_view([torch.float64, torch.float16, torch.int32, torch.bool]).numpy().copy(order=random.choice("CFK"))
    return array.astype(array.dtype.newbyteorder(random.choice("<>")))


def random_tree(path, expected, leaf, depth):
    if depth == 0 or random.random() < 0.3:
        if random.random() < 0.2:
            return random.choice([3, 2**80, -0.5, "text é", None, b"\xff", np.float32(1), {1, 2}])
        expected[path] = random.choice(list(expected.values())) if expected and random.random() < 0.1 else leaf()
        return expected[path]
    kind = random.choice([dict, collections.OrderedDict, argparse.Namespace, list, tuple, Pair])
    keys = random.sample(["a", "b c", "层", "layer.0"], 2) if kind in (dict, collections.OrderedDict, argparse.Namespace) else [0, 1]
    children = {key: random_tree(f"{path}.{key}", expected, leaf, depth - 1) for key in keys}
    return kind(children.values()) if kind in (list, tuple) else kind(*children.values()) if kind is Pair else kind(**children)


def random_files(folder):
    """Random views in random nestings, in each format and protocol."""
    results = {}
    for i in range(300):
        path, expected, form = f"{folder}/{i}", {}, ["zip", "legacy", "deflated", "pickle", "npz"][i % 5]
        # Only the zip format has the newer dtypes.
        dtypes = list(DTYPES)[: None if form in ("zip", "deflated") else -3]
        leaf = lambda: random_array() if random.random() < 0.25 else random_view(dtypes)
        root = {key: random_tree(key, expected, leaf, 3) for key in ("x", "y")}
        with open(path, "wb") as file:
            if form == "pickle":
                pickle.dump(root, file, protocol=i // 5 % 6)
            elif form == "npz":
                expected = {"x": random_array(), "y": random_array()}
                random.choice([np.savez, np.savez_compressed])(file, **expected)
            else:
                torch.save(root, file, pickle_protocol=1 + i // 5 % 5, _use_new_zipfile_serialization=form != "legacy")
        if form == "deflated":
            with zipfile.ZipFile(path) as source:
                members = {name: source.read(name) for name in source.namelist()}
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
                for name, data in members.items():
                    target.writestr(name, data)
        results[path] = describe(expected)
    return results


def modules(folder):
    """A pickled module in both formats, TorchScript, and large arrays spelled as text."""
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, bias=False), torch.nn.BatchNorm2d(4)).to(memory_format=torch.channels_last)
    torch.jit.script(net).save(f"{folder}/script")
    results = {f"{folder}/script": describe(net.state_dict())}
    net.register_buffer("scratch", torch.ones(2), persistent=False)
    net.cache = torch.zeros(3)
    for name, is_zip in (("zip", True), ("legacy", False)):
        torch.save(net, f"{folder}/{name}", _use_new_zipfile_serialization=is_zip)
        results[f"{folder}/{name}"] = describe(net.state_dict() | {"scratch": net.scratch})
    arrays = {"big": torch.randn(900, 1000).numpy()}
    torch.save(arrays, f"{folder}/arrays")
    return results | {f"{folder}/arrays": describe(arrays)}


def real_model(folder, original):
    from transformers import AutoModel

    state = AutoModel.from_pretrained(original).state_dict()
    torch.save(state, f"{folder}/zip")
    torch.save(state, f"{folder}/legacy", _use_new_zipfile_serialization=False)
    return {f"{folder}/{name}": describe(state) for name in ("zip", "legacy")}


def weights_only(folder):
    """Whether PyTorch's restricted loader takes each of some checkpoints."""
    eye = torch.eye(2)
    samples = [eye, {"p": torch.nn.Parameter(eye), "s": eye.shape, "d": eye.device, "b": b"x", "c": 1j, "t": eye.dtype, "z": {1}}]
    samples += [eye.to_sparse(), eye.to(torch.float8_e4m3fn), torch.nn.Linear(1, 1), eye.numpy(), argparse.Namespace(w=eye)]
    results = {}
    for i, sample in enumerate(samples):
        for protocol, is_zip in ((2, True), (2, False), (4, True)) if i != 3 else ((2, True),):
            path = f"{folder}/{i}-{protocol}-{is_zip}"
            torch.save(sample, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
            try:
                results[path] = torch.load(path, weights_only=True) is not None
            except pickle.UnpicklingError:
                results[path] = False
    return results


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

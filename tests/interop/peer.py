"""The reference's side of the interop tests: peer.py FUNCTION ARGUMENT... prints the function's result as JSON."""

import hashlib
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

TORCH = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64,
    "BOOL": torch.bool, "C64": torch.complex64, "F4": torch.float4_e2m1fn_x2,
}
rng = np.random.default_rng(20270101)


def from_bytes(data, dtype):
    return torch.frombuffer(bytearray(data.tobytes()), dtype=TORCH[dtype])


def digests(path):
    """What the reference reads from a file."""
    tensors = safetensors.deserialize(Path(path).read_bytes())
    return {name: [t["dtype"], t["shape"], hashlib.sha256(t["data"]).hexdigest()] for name, t in tensors}


def write_samples(folder):
    """Every dtype that PyTorch has, under awkward names, and NumPy's own writer."""
    names = ["", "é", "\uffff", "😀", 'q"\\\n\x7f\x01', "10", "9", "__proto__", "\u2028"]
    tensors = {dtype: from_bytes(rng.integers(0, 2, 48, dtype=np.uint8), dtype).reshape(2, -1) for dtype in TORCH}
    tensors |= {name: torch.tensor(float(i)) for i, name in enumerate(names)} | {"empty": torch.zeros(3, 0)}
    safetensors.torch.save_file(tensors, f"{folder}/torch", {"format": "pt\t\u00e9"})
    safetensors.numpy.save_file({"a": rng.normal(size=(3, 4)), "b": np.arange(5, dtype=np.uint16)}, f"{folder}/numpy")


def write_casts(path):
    """Sources named FROM, and for each target the values in its range as FROM>TO, with their results as FROM>TO=."""
    bits32 = rng.integers(0, 2**32, 200_000, dtype=np.uint32)
    spread = rng.normal(size=200_000) * 2.0 ** rng.integers(-30, 66, 200_000)
    sources = {"F32": torch.cat([from_bytes(bits32, "F32"), torch.from_numpy(spread).float()]), "BOOL": torch.tensor([False, True])}
    for dtype, kind in TORCH.items():
        if dtype not in ("BOOL", "F4") and kind.itemsize <= 2:
            sources[dtype] = from_bytes(np.arange(256**kind.itemsize, dtype=f"u{kind.itemsize}"), dtype)
    tensors = {}
    for source, values in sources.items():
        exact = values.double()
        for target in TORCH.keys() - {"C64", "F4", "F8_E8M0"}:
            kind = TORCH[target]
            if kind.is_floating_point:
                fits = exact.isnan() | (exact.abs() <= torch.finfo(kind).max)
            elif kind == torch.bool:
                fits = torch.ones_like(exact, dtype=torch.bool)
            else:
                fits = (exact.trunc() >= float(torch.iinfo(kind).min)) & (exact.trunc() < float(torch.iinfo(kind).max + 1))
            raw = values.view(torch.uint8).reshape(len(values), -1)
            chosen = raw[fits].reshape(-1).view(values.dtype)
            tensors |= {f"{source}>{target}": chosen, f"{source}>{target}=": chosen.to(kind).clone()}
    # PyTorch rounds twice from F64. NumPy does not.
    for target, kind in (("F32", np.float32), ("F16", np.float16)):
        near_ties = np.arange(1024, 2048) + 0.5 + 2.0**-30
        chosen = np.concatenate([spread[np.abs(spread) <= np.finfo(kind).max], near_ties])
        tensors |= {f"F64>{target}": torch.from_numpy(chosen), f"F64>{target}=": torch.from_numpy(chosen.astype(kind))}
    safetensors.torch.save_file(tensors, path)


def small_floats():
    """The value of each code of the types that PyTorch cannot decode."""
    kinds = {"F4": (ml_dtypes.float4_e2m1fn, 16), "F6_E2M3": (ml_dtypes.float6_e2m3fn, 64), "F6_E3M2": (ml_dtypes.float6_e3m2fn, 64)}
    return {name: np.arange(n, dtype=np.uint8).view(kind).astype(float).tolist() for name, (kind, n) in kinds.items()}


def sliced(path):
    """NumPy's result for each [shape, slice] in a JSON file, on a tensor that counts up."""
    results = []
    for shape, specs in json.loads(Path(path).read_text()):
        index = tuple(spec if isinstance(spec, int) else slice(*(spec or [None])) for spec in specs)
        result = np.arange(np.prod(shape, dtype=int)).reshape(shape)[index]
        results.append([result.shape, result.ravel().tolist()])
    return results


def write_printed(path):
    """Arrays, and how NumPy prints them."""
    arrays = {"bool": rng.random((3, 20)) > 0.5, "ints": rng.integers(-999, 10**6, (4, 9, 40)), "cube": rng.integers(0, 9, (2, 2, 2, 50))}
    arrays |= {"special": np.array([np.nan, 1, -np.inf, -0.0]), "complex": np.array([1 + 2.5j, -3.25 - 1j], np.complex64)}
    for kind in (np.float16, np.float32, np.float64):
        for i, (shape, scale, offset) in enumerate([((30,), 1, 9), ((50, 50), 0.02, 0), ((2, 3, 9), 1e-3, 0), ((7,), 500, 2000)]):
            arrays[f"{kind.__name__}.{i}"] = (rng.normal(size=shape) * scale + offset).astype(kind)
        arrays[f"{kind.__name__}.round"] = np.array([[0.5, 100], [2.25, -3]], kind)
    safetensors.numpy.save_file(arrays, path)
    return {name: str(array) for name, array in arrays.items()}


def statistics(path):
    arrays = {name: array.astype(float) for name, array in safetensors.numpy.load_file(path).items()}
    return {name: [a.min(), a.max(), a.mean(), a.std(), int((a == 0).sum())] for name, a in arrays.items()}


def write_dequantized(path, expected_path):
    """A weight in blocks of 128 with a short last block, and its values as transformers computes them."""
    weight = (torch.randn(576, 300) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand(5, 3)
    full = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:576, :300]
    safetensors.torch.save_file({"l.weight": weight, "l.weight_scale_inv": scale}, path)
    safetensors.torch.save_file({"l.weight": (weight.float() * full).bfloat16()}, expected_path)


def loads_as_cast(original, folder):
    """Whether transformers loads `folder` as exactly `original` in BF16."""
    from transformers import AutoModel

    expected = AutoModel.from_pretrained(original).bfloat16().state_dict()
    model, report = AutoModel.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    return not report["missing_keys"] and all(torch.equal(value, expected[name]) for name, value in model.state_dict().items())


def greedy(folder, prompt, count):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=int(count))[0].tolist()
    return tokenizer.decode(ids), ids


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

"""Writes ONNX models with the library that owns the format, and says what that reads from them."""

import hashlib
import json
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DTYPES = dict(
    FLOAT="F32", DOUBLE="F64", FLOAT16="F16", BFLOAT16="BF16", BOOL="BOOL", COMPLEX64="C64",
    INT8="I8", INT16="I16", INT32="I32", INT64="I64", UINT8="U8", UINT16="U16", UINT32="U32", UINT64="U64",
    FLOAT8E4M3FN="F8_E4M3", FLOAT8E4M3FNUZ="F8_E4M3FNUZ", FLOAT8E5M2="F8_E5M2", FLOAT8E5M2FNUZ="F8_E5M2FNUZ",
    FLOAT8E8M0="F8_E8M0", FLOAT4E2M1="F4", FLOAT6E2M3="F6_E2M3", FLOAT6E3M2="F6_E3M2",
)


def digests(path):
    """The dtype, the shape and the hash of the raw bytes of each initializer."""
    result = {}
    for tensor in onnx.load(path).graph.initializer:
        raw = numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
        dtype = DTYPES[TensorProto.DataType.Name(tensor.data_type)]
        result[tensor.name] = [dtype, list(tensor.dims), hashlib.sha256(raw).hexdigest()]
    return result


def every_type(folder):
    """Each type as raw bytes and as a typed list, inside the file, in one other file, and in a file for each tensor."""
    random = np.random.default_rng(0)
    tensors = []
    for name in DTYPES:
        code = getattr(TensorProto, name)
        dtype = helper.tensor_dtype_to_np_dtype(code)
        if "INT" in name:
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (25, 12), dtype, endpoint=True)
        else:
            values = (random.normal(size=(25, 12)) * (random.random((25, 12)) < 0.8)).astype(np.float32)
            values = (abs(values) + 1 if "E8M0" in name else values).astype(dtype)
        tensors.append(numpy_helper.from_array(values, f"{name}.raw"))
        tensors.append(helper.make_tensor(f"{name}.list", code, values.shape, values.ravel()))
    layouts = dict(inline={}, one=dict(location="weights"), each=dict(all_tensors_to_one_file=False))
    for name, options in layouts.items():
        model = helper.make_model(helper.make_graph([], "graph", [], [], tensors))
        onnx.save(model, f"{folder}/{name}.onnx", save_as_external_data=bool(options), size_threshold=0, **options)
    return {path: digests(path) for path in (f"{folder}/{name}.onnx" for name in layouts)}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

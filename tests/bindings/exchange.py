"""exchange.py FRAMEWORK OURS THEIRS: loads our file with one of the reference's bindings, and saves each tensor plus one."""

import importlib
import sys

framework, ours, theirs = sys.argv[1:]
binding = importlib.import_module(f"safetensors.{framework}")
tensors = binding.load_file(ours)
assert all(list(tensor.shape) == [2, 3] for tensor in tensors.values())
binding.save_file({name: tensor + 1 for name, tensor in tensors.items()}, theirs, {"format": framework})

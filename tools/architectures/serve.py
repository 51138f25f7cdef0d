"""Answers the requests of main.ts, each a line of JSON with the name of a function here and its arguments."""
import gc
import json
import os
import signal
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1", LOGURU_LEVEL="ERROR")
sys.dont_write_bytecode = True
warnings.filterwarnings("ignore")
# Libraries print, so the answers get a descriptor of their own.
ANSWERS = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

from importlib.metadata import version

import transformers

import describe
import tiny
from in_transformers import Original

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
TIMEOUT_SECONDS = 120
# Hidden and inner sizes. Some faults start at the second block of 128, and some need two sizes that differ.
WIDTHS = [(256, 384), (384, 256)]
samples = []
originals = {}


def versions():
    return {name: version(name) for name in ("transformers", "compressed-tensors", "vllm")}


def model_types():
    return list(tiny.CLASS_NAMES)


def examine(model_type):
    """Gives the row of a type, and the number of its samples."""
    originals.clear()
    try:
        settings = tiny.tiny_settings(model_type, *WIDTHS[0])
    except Exception:
        # The full model still tells which tensors are tied, transposed or kept in F32.
        return {"row": describe.describe(model_type, tiny.default_settings(model_type))[0], "count": 0}
    row, variants = describe.describe(model_type, settings)
    samples[:] = [settings, *variants]
    try:
        other = tiny.tiny_settings(model_type, *WIDTHS[1])
        samples.insert(1, tiny.changed_everywhere(other, {"tie_word_embeddings": False}))
    except Exception:
        pass
    return {"row": row, "count": len(samples)}


def save(model_type, index, folder):
    tiny.make(model_type, samples[index]).save_pretrained(folder)


def open_in_transformers(model_type, folder):
    """Gives whether the model could be run."""
    originals[folder] = Original(getattr(transformers, tiny.CLASS_NAMES[model_type][0]), folder)
    return originals[folder].outputs is not None


def check_in_transformers(folder, *arguments):
    originals[folder].check(*arguments)


def is_in_vllm(class_name):
    import in_vllm

    return in_vllm.is_registered(class_name)


def check_in_vllm(folder):
    import in_vllm

    in_vllm.check(folder)


def on_alarm(*_):
    raise TimeoutError


# The libraries have millions of objects, which each collection would visit.
gc.set_threshold(100_000)
signal.signal(signal.SIGALRM, on_alarm)
for line in sys.stdin:
    name, *arguments = json.loads(line)
    signal.alarm(TIMEOUT_SECONDS)
    try:
        answer = {"value": globals()[name](*arguments)}
    except Exception as error:
        answer = {"error": " ".join(repr(error).split())[:300]}
    signal.alarm(0)
    print(json.dumps(answer, default=str), file=ANSWERS, flush=True)

"""Makes tiny models, and loads what the command makes of them in transformers and in vLLM. It prints one line of JSON."""
import json
import os
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1", LOGURU_LEVEL="ERROR")
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../tools/architectures"))
warnings.filterwarnings("ignore")
import torch
import transformers

import tiny
from in_transformers import Original


def make(folder, model_type, options):
    """`inner` is another type for the language model, and `stacked` saves the experts as they are loaded."""
    settings = tiny.tiny_settings(model_type, 256, 384)
    if "inner" in options:
        settings["text_config"] = tiny.tiny_settings(options["inner"], 256, 384)
    tiny.make(model_type, settings).save_pretrained(folder, save_original_format=not options.get("stacked"))


def in_transformers(original, quantized, decoded):
    config = transformers.AutoConfig.from_pretrained(original)
    Original(getattr(transformers, config.architectures[0]), original).check(quantized, decoded, True)


def under_other_classes(original, quantized):
    """The bare model and a classifier must lack only what they lack unquantized."""
    for auto in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        try:
            _, usual = auto.from_pretrained(original, output_loading_info=True)
        except ValueError:
            continue
        model, report = auto.from_pretrained(quantized, dtype=torch.bfloat16, output_loading_info=True)
        odd = set(report["missing_keys"]) - set(usual["missing_keys"])
        assert not odd, f"{type(model).__name__} lacks {min(odd)}"


def in_vllm(folder):
    import in_vllm

    in_vllm.check(folder)


faults = []
for name, *arguments in json.loads(sys.argv[1]):
    try:
        globals()[name](*arguments)
    except Exception as error:
        faults.append(f"{name} {arguments[:2]}: {error!r}"[:400])
print(json.dumps(faults))

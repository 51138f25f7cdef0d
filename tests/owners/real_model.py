"""real_model.py FUNCTION ARGUMENT...: quantizes, adapts and loads a real model with the usual libraries."""
import json
import sys
import this

import torch
import transformers

# Some hundred tokens of English that every Python has.
TEXT = "".join(this.d.get(letter, letter) for letter in this.s) + json.__doc__[:1500]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def perplexities(ours, source, scheme, theirs):
    """Of our folder, and of llmcompressor's with the same layers."""
    from llmcompressor import model_free_ptq

    with open(f"{ours}/config.json") as file:
        model_free_ptq(source, theirs, scheme=scheme, ignore=json.load(file)["quantization_config"]["ignore"], device="cpu")
    tokens = transformers.AutoTokenizer.from_pretrained(ours)(TEXT, return_tensors="pt").input_ids
    return [load(folder)(tokens, labels=tokens).loss.exp().item() for folder in (ours, theirs)]


def adapt(source, target, settings):
    """Saves an adapter with random factors, and beside it the logits that PEFT gives with it."""
    import peft

    torch.manual_seed(0)
    settings, base = json.loads(settings), transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if settings.pop("new_tokens", False):
        base.resize_token_embeddings(base.config.vocab_size + 3, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.01 * torch.randn_like(parameter)
    model.save_pretrained(target)
    torch.save(model(torch.arange(24)[None]).logits, f"{target}.logits")


def distance(adapter, merged):
    """The largest difference from the adapter's logits, as a share of the largest logit."""
    expected = torch.load(f"{adapter}.logits")
    return ((load(merged)(torch.arange(24)[None]).logits - expected).abs().max() / expected.abs().max()).item()


with torch.no_grad():
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

"""real_model.py FUNCTION ARGUMENT...: quantizes, adapts and loads a real model with the usual libraries."""
import json
import sys
import this

import torch
import transformers

# Some hundred tokens of English that every Python has.
TEXT = "".join(this.d.get(letter, letter) for letter in this.s) + json.__doc__[:1500]


def manual():
    """Some ten thousand words of prose from Python's manual, without its examples and tables."""
    from pydoc_data.topics import topics

    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = dict.fromkeys(" ".join(part.split()) for part in paragraphs if part[:1].isalpha() and len(part) > 200)
    return "\n\n".join(prose)[:100_000]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model


def perplexities(ours, source, scheme, theirs, long=""):
    """Of our folder, and of llmcompressor's with the same layers. With `long`, on 4,096 tokens."""
    from llmcompressor import model_free_ptq

    with open(f"{ours}/config.json") as file:
        # llmcompressor knows norms only by that word.
        ignore = [*json.load(file)["quantization_config"]["ignore"], r"re:.*\.ln_"]
    model_free_ptq(source, theirs, scheme=scheme, ignore=ignore, device="cpu")
    tokens = transformers.AutoTokenizer.from_pretrained(ours)(manual() if long else TEXT, return_tensors="pt").input_ids
    if long:
        tokens = tokens[0, :4096].view(8, 512)
    losses = lambda model: torch.stack([model(row[None], labels=row[None]).loss.float() for row in tokens])
    return [losses(load(folder)).mean().exp().item() for folder in (ours, theirs)]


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


def merge(source, adapter, target):
    """Merges an adapter with PEFT, in the dtype of the base."""
    import peft

    peft.PeftModel.from_pretrained(load(source), adapter).merge_and_unload().save_pretrained(target)


def linear_gpt2(source, target):
    """Saves GPT-2 as GPTBigCode, which is the same model with linear layers for its transposed ones."""
    old = load(source)
    config = transformers.GPTBigCodeConfig(multi_query=False, activation_function="gelu_new")
    new, state = transformers.GPTBigCodeForCausalLM(config).eval(), old.state_dict()
    for name, tensor in state.items():
        if ".c_" in name:
            state[name] = tensor.t()
        if ".c_attn" in name:
            state[name] = state[name].unflatten(0, (3, config.n_head, -1)).transpose(0, 1).flatten(0, 2)
    new.load_state_dict(state)
    assert torch.allclose(*(model(torch.arange(24)[None]).logits for model in (old, new)), atol=0.01)
    new.to(torch.bfloat16).save_pretrained(target)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(target)


def distance(adapter, merged):
    """The largest difference from the adapter's logits, as a share of the largest logit."""
    expected = torch.load(f"{adapter}.logits")
    return ((load(merged)(torch.arange(24)[None]).logits - expected).abs().max() / expected.abs().max()).item()


with torch.no_grad():
    print("\n" + json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

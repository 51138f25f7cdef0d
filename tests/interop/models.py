"""Loads whole folders with transformers and diffusers. Usage: models.py FUNCTION ARGUMENT..."""
import json
import os
import shutil
import sys

import torch
import transformers

TOKENS = torch.arange(100, 116)[None]


def pickled(source, target):
    """A folder as old versions of transformers wrote it, with the tied head stored too."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(transformers.AutoModelForCausalLM.from_pretrained(source).state_dict(), f"{target}/pytorch_model.bin")
    return True


def logits(source, *folders):
    """For each folder: the dtype that it loads in, whether its logits are the source's in that dtype, and its tokens."""
    results = []
    for folder in folders:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        expected = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=model.dtype)
        tokens = transformers.AutoTokenizer.from_pretrained(folder)("Hello world").input_ids
        is_right = not report["missing_keys"] and torch.equal(model(TOKENS).logits, expected(TOKENS).logits)
        results.append([str(model.dtype), is_right, tokens])
    return results


def pipeline(target):
    """A small Stable Diffusion with random weights, in F32 and as the variant fp16."""
    import diffusers

    torch.manual_seed(0)
    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "sample_size": 8}
    unet = diffusers.UNet2DConditionModel(
        **sizes, down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), cross_attention_dim=16
    )
    vae = diffusers.AutoencoderKL(**sizes, down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2))
    tokenizer = transformers.CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2}, merges=[], model_max_length=8)
    whole = diffusers.StableDiffusionPipeline(vae, text, tokenizer, unet, diffusers.DDIMScheduler(), None, None, requires_safety_checker=False)
    whole.save_pretrained(target, max_shard_size="100KB")
    whole.to(torch.float16).save_pretrained(target, variant="fp16")
    return True


def pictures(source, folder, variant=None):
    """Whether the folder draws what the source does once its weights are rounded to F16."""
    import diffusers

    def draw(path, **options):
        whole = diffusers.DiffusionPipeline.from_pretrained(path, **options).to(torch.float32)
        return whole("a", num_inference_steps=2, generator=torch.manual_seed(0), output_type="pt").images

    return torch.equal(draw(folder, variant=variant), draw(source, variant="fp16"))


def cached(name):
    """What huggingface_hub makes of the cache, without the network."""
    from huggingface_hub import scan_cache_dir

    report, model = scan_cache_dir(), transformers.AutoModel.from_pretrained(name)
    files = [os.path.basename(file.file_path) for repo in report.repos for file in repo.refs["main"].files]
    return {"warnings": len(report.warnings), "model": type(model).__name__, "weights": [file for file in files if "model." in file]}


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

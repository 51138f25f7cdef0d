"""Opens what the command writes with ComfyUI's own loaders, and compares the outputs of the models."""
from comfy_models import *
import comfy.lora
import comfy.model_management
import comfy.sd
import comfy.sd1_clip
from safetensors.torch import load_file, save_file

# The smallest models that ComfyUI still recognizes, with the shapes of their latents and of their other inputs.
FAMILIES = dict(
    sd15=(lambda: unet([1, 0], width=320, context=768), (4, 8, 8), dict(context=(5, 768))),
    flux=(lambda: flux(256), (16, 8, 8), dict(context=(5, 256), y=(768,), guidance=())),
    wan=(lambda: wan(256, "t2v"), (16, 1, 8, 8), dict(context=(5, 4096))),
    qwen=(lambda: qwen(heads=24, blocks=1), (16, 1, 4, 4), dict(context=(5, 3584))),
)


class NoWarnings(logging.Handler):
    """ComfyUI only logs a tensor that is missing, left over or not patched."""

    def emit(self, record):
        message = record.getMessage()
        is_expected = "No VAE weights" in message or "text_projection" in message
        assert record.levelno < logging.WARNING or is_expected, message


def save_base(family):
    tensors = randomized(FAMILIES[family][0]()[0]).state_dict()
    if family == "sd15":
        clip = randomized(comfy.sd1_clip.SDClipModel(dtype=torch.float32).transformer).state_dict()
        tensors = prefixed(CHECKPOINT, tensors) | prefixed("cond_stage_model.transformer.", clip)
    save_file({name: tensor.half() for name, tensor in tensors.items()}, "base.safetensors")
    logging.getLogger().addHandler(NoWarnings())


def load(family, path):
    """The diffusion model, and the text encoder if the file has one."""
    if family == "sd15":
        return comfy.sd.load_checkpoint_guess_config(path, output_vae=False)[:2]
    return comfy.sd.load_diffusion_model(path), None


def outputs_of(family, model, clip):
    _, latent, others = FAMILIES[family]
    generator = torch.Generator().manual_seed(1)
    inputs = {name: torch.randn(1, *shape, generator=generator) for name, shape in others.items()}
    noise = torch.randn(1, *latent, generator=generator)
    comfy.model_management.load_models_gpu([model], force_full_load=True)
    outputs = [model.model.diffusion_model(noise, torch.tensor([0.5]), **inputs)]
    if clip:
        outputs.append(clip.encode_from_tokens(clip.tokenize("a cat")))
    comfy.model_management.unload_all_models()
    return outputs


def adapter_for(model, clip, starts, kinds):
    """Random factors under each key of ComfyUI's own map that has one of the `starts`, of the `kinds` in turn."""
    keys = comfy.lora.model_lora_keys_unet(model.model, {})
    weights = model.model.state_dict()
    if clip:
        comfy.lora.model_lora_keys_clip(clip.cond_stage_model, keys)
        weights |= clip.cond_stage_model.state_dict()
    adapter = {}
    places = set()
    for key, place in sorted(keys.items()):
        name, part = (place, None) if isinstance(place, str) else place[:2]
        weight = weights.get(name)
        if not f"{key}.weight".startswith(starts) or weight is None or not name.endswith(".weight") or (name, part) in places:
            continue
        if key.endswith("linear1_qkv") or weight.ndim > 4:
            continue
        places.add((name, part))
        rows, *rest = weight.shape
        rows = part[2] if part else rows
        inputs = weight[0].numel()
        ones = [1] * (len(rest) - 1)
        kind = kinds[len(places) % len(kinds)] if rest else "norm"
        shapes = dict(
            norm={"diff": [rows]},
            kohya={"lora_down.weight": [4, *rest], "lora_up.weight": [rows, 4, *ones]},
            peft={"lora_A.weight": [4, *rest], "lora_B.weight": [rows, 4, *ones]},
            loha={f"hada_w{i}_{side}": shape for i in "12" for side, shape in (("a", [rows, 4]), ("b", [4, inputs]))},
            lokr=rest and {"lokr_w1": [2, 2], "lokr_w2": [rows // 2, rest[0] // 2, *rest[1:]]},
        )[kind]
        std = (0.1 * inputs**-0.5) ** (1 / len(shapes))
        adapter |= {f"{key}.{ending}": std * torch.randn(shape) for ending, shape in shapes.items()}
        if kind in ("kohya", "loha"):
            adapter[f"{key}.alpha"] = torch.tensor(2.0)
    return adapter


def adapters_of(family, model, clip):
    """One adapter with the native names, and one with diffusers' where ComfyUI reads those."""
    native = adapter_for(model, clip, ("diffusion_model.",), ["kohya", "loha", "lokr", "peft"])
    if family == "sd15":
        starts = ("lora_unet_down", "lora_unet_mid_", "lora_unet_up", "lora_unet_conv", "lora_te_")
        return [native, adapter_for(model, clip, starts, ["kohya"])]
    if family == "wan":
        return [native, adapter_for(model, clip, ("lora_unet_",), ["peft"])]
    # ComfyUI's map also has the names of related models.
    with torch.device("meta"):
        names = FAMILIES[family][0]()[1]().state_dict()
    return [native, adapter_for(model, clip, tuple(f"transformer.{name}" for name in names), ["peft"])]


def patched(family, path):
    """ComfyUI's model with two adapters, and the flags that give them to the command."""
    model, clip = load(family, path)
    flags = []
    for i, adapter in enumerate(adapters_of(family, *load(family, "base.safetensors"))):
        save_file(adapter, f"adapter{i}.safetensors")
        model, clip = comfy.sd.load_lora_for_models(model, clip, adapter, 0.8, 0.5)
        flags += ["--lora", f"adapter{i}.safetensors", "--strength", "0.8"]
    return (model, clip), flags + (["--strength", "text_encoder=0.5"] if clip else [])


def compare(what, got, wanted, most):
    errors = [distance(*pair) for pair in zip(got, wanted, strict=True)]
    print(f"{what}: the outputs are off by", ", ".join(f"{error:.1e}" for error in errors))
    assert max(errors) < most, what


def merged(family):
    save_base(family)
    plain = outputs_of(family, *load(family, "base.safetensors"))
    models, flags = patched(family, "base.safetensors")
    wanted = outputs_of(family, *models)
    assert min(distance(*pair) for pair in zip(plain, wanted)) > 0.1, "the adapters change too little to show a mistake"
    tensorfile("merge", "base.safetensors", *flags, "--dtype", "F32", "-o", "merged.safetensors")
    compare("merged", outputs_of(family, *load(family, "merged.safetensors")), wanted, 1e-4)


def quantized(family):
    save_base(family)
    plain = outputs_of(family, *load(family, "base.safetensors"))
    models, flags = patched(family, "base.safetensors")
    tuned = outputs_of(family, *models)
    for scheme, dtype, most in (("COMFY_FP8", torch.float8_e4m3fn, 0.08), ("COMFY_INT8", torch.int8, 0.04)):
        tensorfile("quantize", "base.safetensors", "--scheme", scheme, "-o", "small.safetensors")
        assert any(tensor.dtype == dtype for tensor in load_file("small.safetensors").values())
        compare(scheme, outputs_of(family, *load(family, "small.safetensors")), plain, most)
        tensorfile("merge", "small.safetensors", *flags, "--scheme", scheme, "-o", "tuned.safetensors")
        again = outputs_of(family, *load(family, "tuned.safetensors"))
        compare(f"{scheme}, merged and quantized again", again, tuned, min(1.5 * most, distance(plain[0], tuned[0]) / 2))


run(globals())

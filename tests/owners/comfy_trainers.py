"""Adapters that diffusers and LyCORIS have saved, merged into bases with the native names and with diffusers'."""
import copy
import json

from comfy_models import *
import lycoris
import peft
import transformers
from safetensors.torch import load_file, save_file

FAMILIES = dict(
    sd15=lambda: unet([1, 1, 1, 0]),
    sd2=lambda: unet([1, 1, 1, 0], linear=True),
    sdxl=lambda: unet([0, 2, 1], linear=True, labels=20),
    flux=flux,
    flux2=lambda: flux(second=True),
    sd3=sd3,
    wan=wan,
    qwen=qwen,
    z_image=z_image,
)
PEFT_SETTINGS = dict(
    patterns=dict(lora_alpha=6, rank_pattern={"to_q": 2, "q_proj": 2}, alpha_pattern={"to_k": 1, "k_proj": 1}),
    rslora=dict(lora_alpha=3, use_rslora=True),
    dora=dict(lora_alpha=2, use_dora=True),
    bias=dict(lora_alpha=2, lora_bias=True),
)
LYCORIS_SETTINGS = dict(
    lora=dict(algo="lora", train_norm=True),
    tucker=dict(algo="lora", use_tucker=True),
    dora_rows=dict(algo="lora", dora_wd=True),
    dora_columns=dict(algo="lora", dora_wd=True, wd_on_output=False),
    loha=dict(algo="loha"),
    loha_tucker_dora=dict(algo="loha", use_tucker=True, dora_wd=True),
    lokr=dict(algo="lokr", factor=4),
    lokr_tucker=dict(algo="lokr", use_tucker=True, decompose_both=True),
    lokr_whole_dora=dict(algo="lokr", full_matrix=True, dora_wd=True, wd_on_output=False),
)
LAYERS = (torch.nn.Linear, torch.nn.Conv2d)


def check_equal(got, wanted, what):
    assert got.keys() == wanted.keys(), f"{what}: {got.keys() ^ wanted.keys()}"
    for name in wanted:
        assert distance(got[name], wanted[name]) < 1e-5, f"{what}: {name} is off by {distance(got[name], wanted[name])}"


def merge(base, adapter, *flags):
    tensorfile("merge", base, "--lora", adapter, *flags, "-o", "merged.safetensors")
    return {name: tensor.clone() for name, tensor in load_file("merged.safetensors").items()}


def with_peft(model, settings):
    """A copy of `model` with a random adapter on every layer that can have it."""
    can_have = lambda layer: isinstance(layer, LAYERS) and (layer.bias is not None or "lora_bias" not in settings)
    targets = [name for name, layer in model.named_modules() if can_have(layer)]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    wrapped = peft.get_peft_model(copy.deepcopy(model), config)
    for name, tensor in wrapped.named_parameters():
        if "magnitude" in name:
            tensor *= 1 + 0.2 * torch.rand_like(tensor)
    return wrapped


def layers_and_settings(wrapped):
    """As the training scripts of diffusers pass them to `save_lora_weights`."""
    layers = within("base_model.model.", peft.get_peft_model_state_dict(wrapped))
    if not any(name.endswith(".bias") for name in layers):
        layers = diffusers.utils.convert_state_dict_to_diffusers(layers)
    return layers, wrapped.peft_config["default"].to_dict()


def in_both_directions(family):
    native, build, convert = FAMILIES[family]()
    randomized(native)
    theirs = build()
    to_diffusers = lambda tensors: convert(dict(tensors), theirs.config)
    theirs.load_state_dict(to_diffusers(native.state_dict()))
    theirs.save_pretrained("diffusers")
    save_file(prefixed(CHECKPOINT, native.state_dict()), "native.safetensors")
    is_unet = isinstance(native, UNetModel)
    pipeline = diffusers.StableDiffusionPipeline if is_unet else diffusers.FluxPipeline
    component = "unet" if is_unet else "transformer"

    for kind, settings in PEFT_SETTINGS.items():
        # Flux 2 has no biases.
        if kind == "bias" and family == "flux2":
            continue
        wrapped = with_peft(theirs, settings)
        wrapped.save_pretrained(f"peft-{kind}")
        layers, metadata = layers_and_settings(wrapped)
        parts = {f"{component}_lora_layers": layers, f"{component}_lora_adapter_metadata": metadata}
        pipeline.save_lora_weights(kind, **parts)
        wanted = wrapped.merge_and_unload().state_dict()
        for adapter in (f"{kind}/pytorch_lora_weights.safetensors", f"peft-{kind}"):
            check_equal(merge("diffusers", adapter), wanted, f"{adapter} on diffusers' names")
            merged = within(CHECKPOINT, merge("native.safetensors", adapter))
            check_equal(to_diffusers(merged), wanted, f"{adapter} on the native names")

    # With no metadata, the reference is what the loader of diffusers makes of the file.
    layers = within("base_model.model.", peft.get_peft_model_state_dict(with_peft(theirs, PEFT_SETTINGS["patterns"])))
    pipeline.save_lora_weights("plain", **{f"{component}_lora_layers": layers})
    loaded = copy.deepcopy(theirs)
    loaded.load_lora_adapter("plain", weight_name="pytorch_lora_weights.safetensors", prefix=component)
    loaded.fuse_lora()
    loaded.unload_lora()
    check_equal(to_diffusers(within(CHECKPOINT, merge("native.safetensors", "plain"))), loaded.state_dict(), "no metadata")

    for kind, settings in LYCORIS_SETTINGS.items():
        trained = with_lycoris(native, settings, f"{kind}.safetensors")
        merged = within(CHECKPOINT, merge("native.safetensors", f"{kind}.safetensors"))
        check_forward(trained, native, merged, kind)
        check_equal(merge("diffusers", f"{kind}.safetensors"), to_diffusers(merged), f"{kind} on diffusers' names")


def with_lycoris(model, settings, path):
    """A copy of `model` with a random adapter on every layer, which is saved at `path`."""
    trained = copy.deepcopy(model)
    preset = dict(enable_conv=True, target_module=[type(model).__name__], target_name=[])
    lycoris.config.PRESET["all"] = preset
    network = lycoris.create_lycoris(trained, 1.0, linear_dim=2, linear_alpha=3, preset="all", **settings)
    # A norm that has no weight can be trained, but not merged.
    network.loras = [lora for lora in network.loras if getattr(lora.org_module[0], "weight", None) is not None]
    network.apply_to()
    for name, tensor in network.named_parameters():
        tensor += 0.2 * torch.randn_like(tensor) * (tensor if "dora" in name else 1)
    network.save_weights(path, torch.float32, {})
    return trained


def check_forward(trained, model, merged, what):
    """The forward pass of LyCORIS is the reference, so each layer with the merged weights must give its outputs."""
    ours = copy.deepcopy(model)
    ours.load_state_dict(merged)
    changed = 0
    for name, layer in ours.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            inputs = torch.randn(2, layer.in_channels, 6, 6)
        elif isinstance(layer, torch.nn.GroupNorm):
            inputs = torch.randn(2, layer.num_channels, 6, 6)
        elif isinstance(layer, (torch.nn.Linear, torch.nn.LayerNorm, torch.nn.RMSNorm)) and layer.weight is not None:
            inputs = torch.randn(8, layer.weight.shape[-1])
        else:
            continue
        wanted = trained.get_submodule(name)(inputs)
        assert distance(layer(inputs), wanted) < 1e-4, f"{what}: {name} is off by {distance(layer(inputs), wanted)}"
        changed += distance(model.get_submodule(name)(inputs), wanted) > 1e-3
    assert changed > 10, f"{what} changes only {changed} layers"


def open_clip(width):
    """The tensors of a text encoder with OpenCLIP's names and PyTorch's fused attention."""
    nn = torch.nn
    block = lambda: nn.ModuleDict(dict(
        ln_1=nn.LayerNorm(width), attn=nn.MultiheadAttention(width, 2), ln_2=nn.LayerNorm(width),
        mlp=nn.ModuleDict(dict(c_fc=nn.Linear(width, 40), c_proj=nn.Linear(40, width))),
    ))  # fmt: skip
    model = nn.ModuleDict(dict(
        transformer=nn.ModuleDict(dict(resblocks=nn.ModuleList([block(), block()]))),
        token_embedding=nn.Embedding(50, width), ln_final=nn.LayerNorm(width),
    ))  # fmt: skip
    bare = dict(positional_embedding=torch.randn(77, width), text_projection=torch.randn(width, width))
    return randomized(model).state_dict() | bare


def text_encoders():
    clip = lambda width: transformers.CLIPTextConfig(
        vocab_size=50, hidden_size=width, projection_dim=width, intermediate_size=40, num_hidden_layers=2, num_attention_heads=2
    )
    t5 = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, feed_forward_proj="gated-gelu")
    models = dict(
        text_encoder=randomized(transformers.CLIPTextModel(clip(16))),
        text_encoder_2=transformers.CLIPTextModelWithProjection(clip(32)),
        text_encoder_3=randomized(transformers.T5EncoderModel(t5)),
    )
    fused = open_clip(32)
    from_open_clip = lambda tensors: converters.convert_open_clip_checkpoint(models["text_encoder_2"], tensors, "")
    models["text_encoder_2"].load_state_dict(from_open_clip(fused))
    strengths = dict(text_encoder=0.5, text_encoder_2=1.5, text_encoder_3=0.75)
    adapter, settings, kohya, wanted = {}, {}, {}, {}
    for number, (component, model) in enumerate(models.items(), 1):
        model.save_pretrained(f"pipeline/{component}")
        wrapped = with_peft(model, PEFT_SETTINGS["patterns"])
        layers, metadata = layers_and_settings(wrapped)
        adapter |= prefixed(f"{component}.", layers)
        settings |= {f"{component}.{key}": value for key, value in metadata.items()}
        for name, layer in wrapped.base_model.model.named_modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                key = f"lora_te{number}_{'text_model.' * (number == 1)}{name}".replace(".", "_")
                kohya[f"{key}.lora_down.weight"] = layer.lora_A["default"].weight
                kohya[f"{key}.lora_up.weight"] = layer.lora_B["default"].weight
                kohya[f"{key}.alpha"] = torch.tensor(float(layer.lora_alpha["default"]))
                layer.scale_layer(strengths[component])
        wanted[component] = wrapped.merge_and_unload().state_dict()
    save_file(adapter, "diffusers.safetensors", {"lora_adapter_metadata": json.dumps(settings, default=list)})
    save_file(kohya, "kohya.safetensors")
    json.dump({component: ["transformers", ""] for component in models}, open("pipeline/model_index.json", "w"))
    prefixes = ["conditioner.embedders.0.transformer.text_model.", "conditioner.embedders.1.model.", "text_encoders.t5xxl.transformer."]
    stored = [models["text_encoder"].state_dict(), fused, models["text_encoder_3"].state_dict()]
    whole = {name: tensor.clone() for pair in zip(prefixes, stored) for name, tensor in prefixed(*pair).items()}
    save_file(whole, "checkpoint.safetensors")

    flags = [f"--strength={component}={strength}" for component, strength in strengths.items()]
    for adapter in ("diffusers.safetensors", "kohya.safetensors"):
        first, second, third = (within(prefix, merge("checkpoint.safetensors", adapter, *flags)) for prefix in prefixes)
        for component, got in zip(models, (first, from_open_clip(second), third)):
            check_equal(got, wanted[component], f"{adapter} on a checkpoint's {component}")
        tensorfile("merge", "pipeline", "--lora", adapter, *flags, "-o", "all/")
        for component, model in models.items():
            tensorfile("merge", f"pipeline/{component}", "--lora", adapter, *flags, "-o", f"{component}/")
            for folder in (f"all/{component}", component):
                check_equal(type(model).from_pretrained(folder).state_dict(), wanted[component], f"{adapter} on {folder}")


run(globals())

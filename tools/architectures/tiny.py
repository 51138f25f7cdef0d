"""A tiny model with random weights for each model type that transformers has, and a way to run it."""
import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from settings import SETTINGS, VARIANTS

# The tasks whose classes published checkpoints usually name, with the likeliest first.
USUAL_TASKS = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION", "CTC"]
MAX_PARAMETERS = 120e6
EXPERT_COUNTS = "num_experts num_local_experts n_routed_experts moe_num_experts"


def class_names():
    """The classes of each model type. The first is the one that is tried."""
    usual = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in USUAL_TASKS]
    others = [name for name in dir(auto) if name.startswith("MODEL_FOR") and name.endswith("_NAMES")]
    backbones = "MODEL_FOR_BACKBONE_MAPPING_NAMES"
    found = {}
    for mapping in [*usual, *(name for name in others if name != backbones), "MODEL_MAPPING_NAMES", backbones]:
        for model_type, names in getattr(auto, mapping).items():
            found.setdefault(model_type, []).extend([names] if isinstance(names, str) else names)
    # The image classifiers of CLIP and its kin have no text model, which their published checkpoints do.
    for model_type in auto.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING_NAMES:
        if found[model_type][0].endswith("ForImageClassification"):
            found[model_type].insert(0, auto.MODEL_MAPPING_NAMES[model_type])
    return {model_type: list(dict.fromkeys(names)) for model_type, names in sorted(found.items())}


CLASS_NAMES = class_names()


def sizes(width, inner):
    """The small value for each setting that is a size."""
    groups = {
        "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size out_hidden_size": width,
        "projection_dim projection_size emb_dim cross_attention_hidden_size embedding_dim d_latents": width,
        "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim hidden_dim ffn_hidden_size intermediate_size_mlp": inner,
        "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": inner,
        "expert_ffn_hidden_size d_inner dense_intermediate_size projection_intermediate_size projector_input_dim projector_output_dim": inner,
        "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers depth num_blocks": 2,
        "conf_num_hidden_layers": 2,
        "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
        f"{EXPERT_COUNTS} linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
        "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts": 2,
        "n_group topk_group first_k_dense_replace": 1,
        "head_dim d_kv v_head_dim global_head_dim d_head": width // 4,
        "kv_lora_rank q_lora_rank": 128,
        "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size entity_vocab_size": 384,
        "num_kv_shared_layers num_nextn_predict_layers": 0,
        "max_source_positions rotary_dim chunk_size": 16,
    }
    return {name: value for names, value in groups.items() for name in names.split()}


# Settings that some default configurations leave open, although the model needs them.
NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size", "n_routed_experts", "pad_token_id"}


def shrink(settings, table):
    """`settings` with the sizes in `table`, at every level."""
    small = {}
    for key, value in settings.items():
        is_layer_list = isinstance(value, list) and len(value) == settings.get("num_hidden_layers") and len(value) > 2
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            value = shrink(value, table)
        elif key == "head_dim" and "qk_rope_head_dim" in settings:
            pass
        elif (type(value) is int or (value is None and key in NEEDED)) and key in table:
            value = table[key]
        elif type(value) is int and ("token_id" in key or "token_index" in key) and value > 300:
            value = 300 + value % 83
        elif key in ("out_features", "out_indices", "stage_names"):
            continue
        elif key == "pad_token_id" and value is None:
            value = 0
        elif is_layer_list:
            value = [value[0], next((kind for kind in value if kind != value[0]), value[-1])]
        elif key == "depths" and isinstance(value, (list, tuple)):
            value = [1] * len(value)
        elif key == "rope_parameters" and isinstance(value, dict) and "mrope_section" in value and "head_dim" in table:
            value = {**value, "mrope_section": rope_sections(table["head_dim"] * value.get("partial_rotary_factor", 1))}
        small[key] = value
    if type(small.get("image_size")) is int and type(small.get("patch_size")) is int and "window_size" not in small:
        small["image_size"] = 4 * small["patch_size"]
    return small


def rope_sections(head_dim):
    pairs = int(head_dim) // 2
    return [pairs // 2, pairs // 4, pairs // 4]


def merged(settings, changes):
    result = dict(settings)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(settings.get(key), dict)
        result[key] = merged(settings[key], value) if is_nested else value
    return result


def on_meta(class_name, settings):
    """The model's structure, with no values."""
    model_class = getattr(transformers, class_name)
    with torch.device("meta"):
        return model_class._from_config(model_class.config_class.from_dict(copy.deepcopy(settings)), dtype=torch.bfloat16)


def default_settings(model_type):
    config_class = getattr(transformers, CLASS_NAMES[model_type][0]).config_class
    return config_class().to_dict()


def tiny_settings(model_type, width, inner):
    """A model whose widths depend on each other in ways that the general rule breaks keeps them, and only loses depth."""
    table = sizes(width, inner)
    shallow = {key: value for key, value in table.items() if value == 2 or "vocab" in key}
    changes = SETTINGS.get(model_type, lambda *_: {})(width, inner)
    errors = []
    for attempt in (table, shallow):
        try:
            settings = merged(shrink(default_settings(model_type), attempt), changes)
            count = sum(parameter.numel() for parameter in on_meta(CLASS_NAMES[model_type][0], settings).parameters())
            assert count < MAX_PARAMETERS, "it did not shrink"
            return settings
        except Exception as error:
            errors.append(error)
    raise errors[0]


def changed_everywhere(settings, changes):
    """`settings` with `changes` at every level that has the setting."""
    return {
        key: changed_everywhere(value, changes) if isinstance(value, dict) else changes.get(key, value)
        for key, value in settings.items()
    }


def variants(settings):
    """Copies of `settings` that may give the model other layers: each boolean setting negated, and each of `VARIANTS`."""
    levels = [settings, settings.get("text_config") or {}]
    switches = {key: not value for level in levels for key, value in level.items() if type(value) is bool}
    ignored = ("output_", "return_", "use_cache", "tie_", "is_encoder_decoder")
    changes = [{key: value} for key, value in switches.items() if not key.startswith(ignored) and "bias" not in key]
    copies = (changed_everywhere(settings, change) for change in changes + VARIANTS)
    return [other for other in copies if other != settings]


def make(model_type, settings):
    model_class = getattr(transformers, CLASS_NAMES[model_type][0])
    torch.manual_seed(0)
    model = model_class(model_class.config_class.from_dict(copy.deepcopy(settings)))
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.is_floating_point() and "A_log" not in name:
            parameter.data.normal_(0, 0.04)
    return model.to(torch.bfloat16)


@torch.no_grad()
def run(model):
    """The model's output as rows, for an input that is always the same."""
    config = model.config
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(5, 90, (2, 12), generator=random)

    def noise(*shape):
        return torch.randn(*shape, generator=random).to(model.dtype)

    def pixels():
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        side = size if isinstance(size, int) else size[0]
        return noise(2, 3, side, side)

    makers = {
        "input_ids": lambda: ids,
        "pixel_values": pixels,
        "input_values": lambda: noise(2, 4000),
        "input_features": lambda: noise(2, config.num_mel_bins, 2 * config.max_source_positions),
    }
    accepted = inspect.signature(model.forward).parameters
    names = [model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]]
    if hasattr(model, "get_text_features") and "pixel_values" in accepted:
        names = ["input_ids", "pixel_values"]
    inputs = {name: makers[name]() for name in names}
    inputs |= {key: value for key, value in {"decoder_input_ids": ids, "use_cache": False}.items() if key in accepted}
    outputs = model(**inputs)
    output = outputs.get("text_embeds", outputs[0]).float()
    return output.reshape(-1, output.shape[-1])

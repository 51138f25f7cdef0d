"""What transformers does with each tensor of a model, read from its structure. src/architectures/row.ts has the terms."""
import os
import re

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import GroupWeightRename, MergeModulelist, WeightConverter
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

import tiny

KINDS = ["linear", "router", "tower", "outer", "tied", "head", "experts", "embedding", "transposed", "other"]
TOWER = re.compile(r"(?:^|[._])(?:vision|visual|audio|image|perceiver|multi_modal_projector|mm_projector)(?:[._]|$)")
# By the operations of a converter, each with its axis.
CONVERSIONS = {
    "Chunk0": "split",
    "Concatenate0": "join",
    "Concatenate1": "joinStacks",
    "MergeModulelist0": "stack",
    "MergeModulelist0 Concatenate1": "stack",
    "Transpose1": "stack",
}
# No other size of a model is likely to be this, or one more.
LABEL_COUNT = 1013
GATED_STACKS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}


def template(name):
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name.removesuffix(".weight"))


def outermost_with(model, config):
    """The path of the first module that was built from `config`, and the module."""
    found = ((path, module) for path, module in model.named_modules() if path and getattr(module, "config", None) is config)
    return next(found, (None, None))


def is_tower(model, path):
    """Whether a module serves another modality than the text that the model is mainly for."""
    try:
        text_config = model.config.get_text_config()
    except ValueError:
        # It has several text models.
        text_config = model.config
    is_apart = text_config is not model.config and not getattr(model.config, "is_encoder_decoder", False)
    text_path, _ = outermost_with(model, text_config) if is_apart else (None, None)
    if text_path is not None and not path.startswith(f"{text_path}."):
        return True
    has_text = text_path is not None or model.main_input_name == "input_ids"
    return has_text and TOWER.search(path) is not None


def routers_of(model, settings):
    """The linear layers that have an output for each expert, or a single one."""
    linear = {path: module for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    more = tiny.changed_everywhere(settings, dict.fromkeys(tiny.EXPERT_COUNTS.split(), 8))
    try:
        other = dict(tiny.on_meta(type(model).__name__, more).named_modules()) if more != settings else linear
    except Exception:
        other = linear
    return {
        path for path, module in linear.items()
        if module.out_features == 1 or getattr(other.get(path), "out_features", module.out_features) != module.out_features
    }


def layers_of(model, routers=frozenset()):
    """The kind of each matrix, and of each stack of experts, by its template."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    layers = {}
    for name, tensor in model.state_dict().items():
        path, _, leaf = name.rpartition(".")
        if tensor.ndim == 3 and re.search(r"(?:^|\.)experts\.\w+(?:\.weight)?$", name) and tensor.shape[1] > 1:
            layers[template(name)] = "experts"
        if tensor.ndim != 2:
            continue
        module = model.get_submodule(path) if leaf == "weight" else None
        if isinstance(module, torch.nn.Embedding):
            kind = "embedding"
        elif isinstance(module, Conv1D):
            kind = "transposed"
        elif not isinstance(module, torch.nn.Linear):
            kind = "other"
        elif "#" not in template(name):
            kind = "outer"
        elif name in tied:
            kind = "tied"
        elif is_tower(model, path):
            kind = "tower"
        else:
            kind = "router" if path in routers or "router" in path else "linear"
        layers[template(name)] = kind
    return layers


def renames_of(model):
    renames = []
    for transform in get_model_conversion_mapping(model, add_legacy=False):
        scope = {} if transform.scope_prefix is None else {"scope": transform.scope_prefix}
        if isinstance(transform, GroupWeightRename):
            # At most one rule may apply to a name. In reverse order, no rule matches what an earlier one has produced.
            pairs = list(zip(transform.source_patterns, transform.target_patterns))
            renames += [{"from": rf"{source}(?!\w)", "to": [target], **scope} for source, target in reversed(pairs)]
            continue
        source = re.sub(r"\(\?P<g\d+>", "(?:", transform.compiled_sources.pattern)
        conversion = conversion_of(transform) if isinstance(transform, WeightConverter) else {}
        renames.append({"from": source, "to": transform.target_patterns, **scope, **conversion})
    return renames


def conversion_of(converter):
    def describe(operation):
        is_counted = getattr(operation, "num_shards_attribute", None) is not None
        axis = getattr(operation, "dim", getattr(operation, "dim0", ""))
        return "" if is_counted else f"{type(operation).__name__}{axis}"

    conversion = CONVERSIONS.get(" ".join(map(describe, converter.operations)), "other")
    is_joined = conversion in ("join", "joinStacks")
    return {"conversion": conversion, **({"order": converter.source_patterns} if is_joined else {})}


def stacks_of(model):
    """How the experts are loaded, and the layers that each stack stands for."""
    if any(type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION for module in model.modules()):
        return {"expertLayout": "apart", "stacks": GATED_STACKS}
    stacks = {
        transform.target_patterns[0].split(".")[-1]: [source.split(".")[-2] for source in transform.source_patterns]
        for transform in get_model_conversion_mapping(model)
        if isinstance(transform, WeightConverter) and isinstance(transform.operations[0], MergeModulelist)
    }
    return {"expertLayout": "joined", "stacks": stacks} if stacks else {}


def is_stack_transposed(model):
    shapes = {name.split(".")[-1]: tensor.shape for name, tensor in model.state_dict().items() if tensor.ndim == 3}
    gate_up, down = shapes.get("gate_up_proj"), shapes.get("down_proj")
    return bool(gate_up and down and gate_up[1:] == (down[2], 2 * down[1]))


def parts_of(model):
    """The inner models whose type the configuration chooses."""
    parts = {}
    for key, config_class in model.config.sub_configs.items():
        config = getattr(model.config, key, None)
        path, module = outermost_with(model, config) if config is not None else (None, None)
        if config_class is transformers.AutoConfig and isinstance(module, transformers.PreTrainedModel):
            has_head = module.base_model is not module
            parts[key] = {"type": config.model_type, "path": path, "hasHead": has_head, "isTower": is_tower(model, f"{path}.")}
    return parts


def f32_patterns(model):
    def patterns(globs):
        return sorted(glob.replace("*", ".*") for glob in globs or ())

    always = [template(name) for name, tensor in model.state_dict().items() if tensor.dtype == torch.float32]
    strict = patterns(model._keep_in_fp32_modules_strict)
    escaped = {re.escape(name).replace(r"\#", r"\d+") + r"(?:\.weight)?$" for name in always}
    return {"f32": strict + sorted(escaped), "f32InF16": patterns(model._keep_in_fp32_modules)}


def heads_of(model_type, settings, known):
    """The linear layers that only the type's other classes have."""
    def in_block(name):
        return re.sub(r"^.*?(?=[^.]*\.#)", "", name)

    blocks = {in_block(name) for name in known if "#" in name}
    heads = set()
    for class_name in tiny.CLASS_NAMES[model_type][1:]:
        try:
            model = tiny.on_meta(class_name, settings)
        except Exception:
            continue
        for name, kind in layers_of(model).items():
            is_new = name not in known and in_block(name) not in blocks and not any(each.endswith(f".{name}") for each in known)
            if is_new and kind in ("linear", "tower", "outer", "tied"):
                heads.add(name)
    return heads


def classes_of(model_type, settings):
    """Where each class of a type has the bare model, which of the modules that others lack it has, and its labels."""
    labels = {"id2label": {index: str(index) for index in range(LABEL_COUNT)}, "label2id": None}
    config_class = getattr(transformers, tiny.CLASS_NAMES[model_type][0]).config_class
    classes, names = {}, {}
    for class_name in tiny.CLASS_NAMES[model_type]:
        try:
            model = tiny.on_meta(class_name, {**settings, **labels})
        except Exception:
            continue
        if model.config_class is not config_class:
            continue
        prefix = "" if model.base_model is model else model.base_model_prefix
        tensors = {name.removeprefix(f"{prefix}."): tensor for name, tensor in model.state_dict().items()}
        names[class_name] = {template(name) for name in tensors}
        rows = {name: len(tensor) - LABEL_COUNT for name, tensor in tensors.items() if tensor.ndim > 0}
        labelled = {template(name): extra for name, extra in rows.items() if extra in (0, 1) and name.endswith(".weight")}
        classes[class_name] = {"prefix": prefix, **({"labels": labelled} if labelled else {})}

    def starts(name):
        steps = name.split(".")
        return [".".join(steps[:count]) for count in range(1, len(steps) + 1)]

    modules = {class_name: {start for name in own for start in starts(name)} for class_name, own in names.items()}
    everything = set().union(*names.values())
    optional = {next(start for start in starts(name) if start not in own) for own in modules.values() for name in everything - own}
    stem = os.path.commonprefix(list(classes))
    return {
        "classStem": stem,
        "classes": {name.removeprefix(stem): {**each, "modules": sorted(optional & modules[name])} for name, each in classes.items()},
    }


def stack_facts_of(model):
    """What PEFT goes by when it adapts stacks of experts."""
    for module in model.modules():
        stacks = [name for name, tensor in module.named_parameters(recurse=False) if tensor.ndim == 3 and tensor.shape[1] > 1]
        if len(stacks) > 1:
            return {"stackOrder": stacks, "declaresTransposedStacks": bool(getattr(module, "is_transposed", False))}
    return {}


def ties_of(model_type, settings):
    """The tensors that `tie_word_embeddings` makes one, from each copy to its source."""
    changes = {"tie_word_embeddings": True}
    try:
        model = tiny.on_meta(tiny.CLASS_NAMES[model_type][0], {**tiny.changed_everywhere(settings, changes), **changes})
    except Exception:
        return {}
    return {copy: source for copy, source in model.all_tied_weights_keys.items() if "#" not in template(copy)}


def describe(model_type, settings):
    """The row of a type, and the variants of `settings` that have further layers."""
    class_name = tiny.CLASS_NAMES[model_type][0]
    model = tiny.on_meta(class_name, settings)
    layers = layers_of(model, routers_of(model, settings))
    f32 = f32_patterns(model)
    stacks = stacks_of(model)
    stack_facts = stack_facts_of(model)
    variants = []
    for variant in tiny.variants(settings):
        try:
            other = tiny.on_meta(class_name, variant)
        except Exception:
            continue
        if layers_of(other).keys() - layers.keys():
            layers = layers_of(other, routers_of(other, variant)) | layers
            f32["f32"] = list(dict.fromkeys(f32["f32"] + f32_patterns(other)["f32"]))
            stacks = stacks or stacks_of(other)
            stack_facts = stack_facts or stack_facts_of(other)
            variants.append(variant)
    try:
        # Some layers are shared, or are there at all, only at the full depth.
        full = layers_of(tiny.on_meta(class_name, tiny.default_settings(model_type)))
        layers = full | layers | {name: kind for name, kind in full.items() if kind == "tied"}
    except Exception:
        pass
    layers |= dict.fromkeys(heads_of(model_type, settings, layers), "head")
    row = {
        "modelClass": class_name,
        "prefix": model.base_model_prefix,
        "renames": renames_of(model),
        "parts": parts_of(model),
        "ties": ties_of(model_type, settings),
        "isTiedByDefault": bool(getattr(model.config, "tie_word_embeddings", False)),
        **{kind: sorted(name for name in layers if layers[name] == kind) for kind in KINDS},
        **classes_of(model_type, settings),
        **stacks,
        **stack_facts,
        "isStackTransposed": is_stack_transposed(model),
        **f32,
    }
    return row, variants

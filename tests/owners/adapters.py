"""Trains adapters of each kind with PEFT, merges them with the command, and compares outputs in transformers.

Its arguments are the command, as JSON, and the names of cases. With no name it lists them. It prints one line of JSON.
"""
import json
import os
import subprocess
import sys
import warnings

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TQDM_DISABLE="1", TORCHDYNAMO_DISABLE="1")
sys.dont_write_bytecode = True
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../../tools/architectures"))
warnings.filterwarnings("ignore")
import peft
import torch
import transformers

import tiny

transformers.logging.set_verbosity(transformers.logging.CRITICAL)
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TASKS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}


def case(model_type, *, tied=None, base=None, trained=None, labels=5, tokens=0, as_loaded=False, inner=96, **lora):
    """`base` and `trained` are the classes that save the base and that train. `tokens` are added to the vocabulary."""
    def check(folder):
        settings = tiny.tiny_settings(model_type, 64, inner)
        if tied is not None:
            settings = {**tiny.changed_everywhere(settings, {"tie_word_embeddings": tied}), "tie_word_embeddings": tied}
        model = tiny.make(model_type, settings).float()
        if base:
            model = getattr(transformers, base).from_config(model.config)
        model.save_pretrained(f"{folder}/base", save_original_format=not as_loaded)
        task = TASKS.get(lora.get("task_type"))
        auto = trained or (task and f"AutoModelFor{task}")
        options = {"num_labels": 2 if task == "QuestionAnswering" else labels, "ignore_mismatched_sizes": True} if auto else {}
        model = (getattr(transformers, auto) if auto else type(model)).from_pretrained(f"{folder}/base", **options)
        if tokens:
            model.resize_token_embeddings(model.config.get_text_config().vocab_size + tokens)
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **lora})
        adapted = peft.get_peft_model(model, config).eval()
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
        adapted.save_pretrained(f"{folder}/adapter", save_embedding_layers=True if tokens else "auto")
        wanted = outputs_of(model)

        command = [*json.loads(sys.argv[1]), "merge", f"{folder}/base", "--lora", f"{folder}/adapter", "-o", f"{folder}/out/"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        [class_name] = transformers.AutoConfig.from_pretrained(f"{folder}/out").architectures
        assert class_name == type(model).__name__, f"it is a {class_name}"
        merged, report = type(model).from_pretrained(f"{folder}/out", output_loading_info=True)
        assert not any(report.values()), report
        error = float((outputs_of(merged.eval()) - wanted).norm() / wanted.norm())
        assert error < 1e-4, f"its outputs are off by {error:.3g}"

    return check


def outputs_of(model):
    """BART's and T5's classifiers need an end-of-text token in each row."""
    if not (model.config.is_encoder_decoder and "ForSequence" in type(model).__name__):
        return tiny.run(model)
    with torch.no_grad():
        return model(torch.tensor([[7, 8, 9, model.config.eos_token_id]])).logits


def of_each(label, types, **options):
    return {f"{label}: {model_type}": case(model_type, **options) for model_type in types.split()}


QUERIES = ["q_proj", "query", "q", "Wqkv", "c_attn"]
TEXT = "llama gpt2 bert roberta modernbert t5 bart"
MOE = "mixtral qwen3_moe gpt_oss llama4_text granitemoe qwen3_vl_moe qwen3_5_moe deepseek_v3"
CASES = {
    **of_each("renamed", "gemma3 qwen2_5_vl llava vit dinov2 nomic_bert"),
    **of_each("saved as loaded", "gemma3 qwen2_5_vl vit mixtral", as_loaded=True),
    **of_each("DoRA and biases", "nomic_bert gpt2 bert", use_dora=True, bias="all"),
    **of_each("bias of B", "gte vit", lora_bias=True, target_modules=["v_proj"]),
    **of_each("experts", MOE, target_modules=["q_proj"], target_parameters=EXPERTS),
    **of_each("square experts", MOE, inner=64, target_modules=[], target_parameters=EXPERTS[1:]),
    **of_each("square gate and up", "mixtral gpt_oss llama4_text", inner=32, target_modules=[], target_parameters=EXPERTS),
    **of_each("stacked experts", "mixtral qwen3_5_moe", as_loaded=True, target_parameters=EXPERTS, rank_pattern={"down_proj": 2}),
    **of_each("experts with no gate", "nemotron_h", target_modules=[], target_parameters=["experts.up_proj", "experts.down_proj"]),
    **of_each("router", "mixtral", target_modules=[], target_parameters=["gate.weight"], use_rslora=True),
    **of_each("attention", "siglip_vision_model", target_modules=["head.attention"]),
    **of_each("sequences", "llama gpt2 gemma3 qwen3_moe roberta modernbert", task_type="SEQ_CLS", target_modules=QUERIES),
    **of_each("sequences", "bart t5", task_type="SEQ_CLS", target_modules=QUERIES, modules_to_save=["classification_head"]),
    **of_each("sequences on a bare model", "bert gpt2 llama", base="AutoModel", task_type="SEQ_CLS"),
    **of_each("sequences with a pooler", "bert deberta-v2", task_type="SEQ_CLS", modules_to_save=["pooler"], target_modules=["intermediate.dense"]),
    **of_each("tokens", "llama gpt2 bert roberta modernbert t5", task_type="TOKEN_CLS", target_modules=QUERIES),
    **of_each("tokens on a classifier", "bert roberta llama", base="AutoModelForSequenceClassification", task_type="TOKEN_CLS", target_modules=QUERIES),
    **of_each("questions", "gpt2 bert roberta t5 bart", task_type="QUESTION_ANS", target_modules=QUERIES),
    **of_each("one label", "bert llama", base="AutoModelForSequenceClassification", task_type="SEQ_CLS", labels=1),
    **of_each("images", "vit swin dinov2", trained="AutoModelForImageClassification", modules_to_save=["classifier"]),
    **of_each("images on a bare model", "vit", base="AutoModel", trained="AutoModelForImageClassification", modules_to_save=["classifier"]),
    **of_each("new tokens", f"{TEXT} whisper marian gemma3", tied=True, tokens=9, target_modules=QUERIES),
    **of_each("new tokens, untied", "llama gemma3", tied=False, tokens=9),
    **of_each("saved head", "llama gpt2 roberta t5 bart mt5 umt5 gemma3", tied=True, modules_to_save=["lm_head"], target_modules=QUERIES),
    **of_each("saved embeddings", "llama bart t5", tied=True, modules_to_save=["embed_tokens"]),
    **of_each("saved and tied", "llama gemma3", tied=True, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    **of_each("saved with new tokens", "llama bart", tied=True, tokens=9, modules_to_save=["embed_tokens", "lm_head"]),
    **of_each("DoRA on embeddings", "llama gemma2 bart", tied=True, use_dora=True, target_modules=["embed_tokens", "q_proj"]),
    **of_each("LoRA on both tied layers", "llama t5", tied=True, target_modules=["embed_tokens", "lm_head"]),
    **of_each("LoRA on a tie", "llama", tied=True, target_modules=["embed_tokens"], ensure_weight_tying=True),
    **of_each("trainable tokens", "llama bart t5 gemma3", tied=True, trainable_token_indices=[7, 8, 20]),
    **of_each("MiCA", "llama", init_lora_weights="mica"),
    **of_each("NoRA", "llama", init_lora_weights="nora"),
    **of_each("VeLoRA", "llama", velora_config={}),
    **of_each("MonteCLoRA", "llama", monteclora_config={}),
}

faults = []
for index, name in enumerate(sys.argv[2:]):
    try:
        CASES[name](os.path.abspath(str(index)))
    except Exception as error:
        faults.append(f"{name}: {error!r}"[:400])
print(json.dumps(faults if sys.argv[2:] else list(CASES)))

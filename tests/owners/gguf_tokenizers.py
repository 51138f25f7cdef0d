"""Puts real tokenizers in a folder, in each form that models have them, with the ids that Hugging Face gives for texts.

Usage: gguf_tokenizers.py FOLDER LLAMA_CPP_SOURCE. FOLDER holds the published ones already, each in a folder.
"""
import json
import os
import shutil
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="error")
import gguf
import mistral_common
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.mistral.tokenizer import MistralConverter
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

home, llama_cpp = map(Path, sys.argv[1:])
MISTRAL = Path(mistral_common.__file__).parent / "data"
PLAIN = "".join([
    "It's 2024:  naïve   cafés cost $1234.50,\n\n\tdon'T they? We'VE 3 33 333 3333 1234567 ½ ٣٤٥ ３４.\r\n",
    "Привет, мир! Γειά σου. مرحبا بالعالم שלום 你好，世界。こんにちは カタカナ 안녕하세요 ᚠᚢᚦ\n",
    "🦙 👩‍👩‍👧 🇫🇷 ✅…—“quoted” a\u00a0b\u3000c \n \n\n\n\t\t\t x\n",
    "def f(xs):\n    return [x**2 for x in xs if x != 0]  # camelCase HTTPServer snake_case\n\n",
    '<div class="a">/usr/bin/env https://example.org/?q=1&r=2</div> ``` """ !!!!!! ......\n',
    *(f"w{' ' * count}" for count in [*range(1, 20), 31, 32, 33, 47, 70]),
    "\n" * 35,
    (llama_cpp / "LICENSE").read_text(),
])
# llama.cpp's rules for some pre-tokenizers cut words at combining marks.
MARKS = "नमस्ते दुनिया สวัสดีครับ cafe\u0301"
NEW_TOKENS = ["<|tool|>", "[note]", "größe"]


def write_pieces(folder, pieces):
    model = ModelProto(trainer_spec={"model_type": "BPE", "byte_fallback": True})
    for piece, score, kind in pieces:
        model.pieces.add(piece=piece, score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


def vocabulary_of(name, *keys):
    fields = gguf.GGUFReader(llama_cpp / f"models/ggml-vocab-{name}.gguf").fields
    return [fields[f"tokenizer.ggml.{key}"].contents() for key in keys]


def copy(source, name, *left_out):
    return Path(shutil.copytree(home / source, home / name, ignore=shutil.ignore_patterns(*left_out)))


def make_missing():
    """Those that no package has in transformers' form."""
    for name, file in [("mistral", "mistral_instruct_tokenizer_240323.model.v3"), ("mixtral", "tokenizer.model.v1")]:
        shutil.copy(MISTRAL / file, copy("llama2", name, "tokenizer.json") / "tokenizer.model")

    # The package that is named for Llama 2 has the vocabulary of Mistral's first model.
    shutil.copy(MISTRAL / "tokenizer.model.v1", copy("llama2", "llama2-both") / "tokenizer.model")

    phi = list(zip(*vocabulary_of("phi-3", "tokens", "scores", "token_type")))
    reserved = [("<unk>", 0, "UNKNOWN"), ("<s>", 0, "CONTROL"), ("</s>", 0, "CONTROL")]
    write_pieces(copy("llama2", "phi3", "tokenizer.json"), reserved + phi[3:32000])
    added = {i: {"content": phi[i][0], "special": True, "rstrip": i > 32000} for i in range(32000, 32011)}
    added[2] = {"content": "</s>", "special": False, "rstrip": True}
    config = json.loads((home / "phi3/tokenizer_config.json").read_text())
    (home / "phi3/tokenizer_config.json").write_text(json.dumps(config | {"added_tokens_decoder": added}))

    ids = json.loads((home / "gemma3/tokenizer.json").read_bytes())["model"]["vocab"]
    kinds = {"<unk>": "UNKNOWN"} | {f"<0x{byte:02X}>": "BYTE" for byte in range(256)}
    pieces = [(piece, -ids[piece], kinds.get(piece, "NORMAL")) for piece in sorted(ids, key=ids.get)]
    write_pieces(copy("gemma3", "gemma3-both"), pieces)

    tekken = MistralConverter(str(MISTRAL / "tekken_240718.json")).converted()
    tekken.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=tekken, bos_token="<s>", eos_token="</s>").save_pretrained(home / "tekken")

    patterns = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}"]
    rebuild("deepseek-coder", patterns)
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    rebuild("qwen35", [words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"])


def rebuild(name, patterns):
    """Makes a tokenizer of one of llama.cpp's vocabularies, and holds it to the ids that the published one gave."""
    tokens, kinds, merges, eos = vocabulary_of(name, "tokens", "token_type", "merges", "eos_token_id")
    normal = {token: i for i, token in enumerate(tokens) if kinds[i] == gguf.TokenType.NORMAL}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(normal, [tuple(merge.split(" ")) for merge in merges]))
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.add_tokens([token for token in tokens if token not in normal and not token.startswith("[PAD")])
    texts = (llama_cpp / f"models/ggml-vocab-{name}.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    answers = (llama_cpp / f"models/ggml-vocab-{name}.gguf.out").read_text().splitlines()
    assert [tokenizer.encode(text).ids for text in texts[:-1]] == [list(map(int, line.split())) for line in answers]
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=tokens[eos]).save_pretrained(home / name)


def describe(folder, model_type):
    """Writes config.json and expected.json, and returns the tokenizer."""
    AutoConfig.for_model(model_type, bos_token_id=None, eos_token_id=None, pad_token_id=None).save_pretrained(folder)
    # transformers 5 takes DeepSeek's for a Llama 2 tokenizer by its class, and then drops each space.
    is_misnamed = folder.name == "deepseek_v3"
    tokenizer = (PreTrainedTokenizerFast if is_misnamed else AutoTokenizer).from_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"] = max(tokenizer.get_vocab().values()) + 6
    config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    (folder / "config.json").write_text(json.dumps(config))
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if "▁▁" not in token.content]
    special = "".join(f"a{token}b {token}c{token}\n{token}{token}" for token in added[:3] + added[-4:])
    spaced = f" a {added[0]} b"
    texts = {"plain": PLAIN, "marks": MARKS, "special": special, "spaced": spaced}
    # For some classes, transformers 5 puts steps of its own in the place of those that the file defines.
    file = folder / "tokenizer.json"
    encoder = tokenizers.Tokenizer.from_file(str(file)) if file.exists() else tokenizer.backend_tokenizer
    expected = {name: {"text": text, "ids": encoder.encode(text).ids} for name, text in texts.items()}
    (folder / "expected.json").write_text(json.dumps(expected))
    return tokenizer


make_missing()
TYPES = {"gemma3": "gemma3_text", "gptoss": "gpt_oss", "mistral": "mistral", "mixtral": "mixtral", "phi3": "phi3", "qwen3": "qwen3"}
for folder in sorted(path for path in home.iterdir() if path.is_dir()):
    family = folder.name.removesuffix("-both")
    model_type = TYPES.get(family, "llama")
    tokenizer = describe(folder, model_type)
    if folder.name == family and family not in ("tekken", "deepseek-coder", "qwen35"):  # which it has saved already
        tokenizer.save_pretrained(home / f"{family}-saved")
        describe(home / f"{family}-saved", model_type)
    if folder.name in ("llama2-both", "mixtral", "smollm2"):  # as a fine-tune's files are laid over its base's
        tokenizer.add_tokens(NEW_TOKENS[1:])
        tokenizer.add_special_tokens({"eos_token": NEW_TOKENS[0]})
        tokenizer.save_pretrained(copy(folder.name, f"{family}-tuned"))
        describe(home / f"{family}-tuned", model_type)

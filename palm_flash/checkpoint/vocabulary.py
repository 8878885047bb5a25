"""Tokenizers as `transformers` and llama.cpp describe them."""

import json
from pathlib import Path
from typing import Any

from palm_flash.checkpoint.folder import read_json
from palm_flash.data import chat
from palm_flash.data.tokenizer import END_TOKENS, ByteTokenizer, SubwordTokenizer, Tokenizer

BYTES_END = "<|endoftext|>"  # byte 255 cannot go by its usual symbol: a special token "ÿ" would be found in text
NAMED = ("bos_token", "eos_token", "pad_token", "unk_token")  # a chat template may use these names
NFC = {"type": "NFC"}  # Qwen's normalizer, which leaves nearly all text as it is
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has the ways to cut a text into words built in, by name. Each is given here as the steps that it takes, and
# whether a word that is in the vocabulary skips the merges.
PRE_TOKENIZERS = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((_WORDS.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_WORDS.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
}


def read_tokenizer(folder: Path) -> tuple[Tokenizer | None, int | None]:
    """The tokenizer in a folder of `transformers`, with its chat template; or the layout, if the template is ours."""
    if not (file := folder / "tokenizer.json").is_file():
        return None, None
    names = "special_tokens_map.json", "tokenizer_config.json", "config.json", "generation_config.json"
    special, theirs, *models = (read_json(folder / name) if (folder / name).is_file() else {} for name in names)
    named = {name: token for name in NAMED if (token := theirs.get(name) or special.get(name))}
    config = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
    path = folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8") if path.is_file() else theirs.get("chat_template")
    if isinstance(template, list):  # Cohere has further ones, for tools and documents
        template = {each["name"]: each["template"] for each in template}["default"]
    if (layout := chat.layout_of_template(template)) is None and template:
        config["chat_template"] = template

    tokenizer = SubwordTokenizer(file, config | {"stop_tokens": []})  # with any config, it finds its BOS token
    end = tokenizer.special_tokens[tokenizer.eos_token]
    if config.get("eos_token", end) != end:
        raise ValueError(f"its end token is {config['eos_token']!r}, which is not in its tokenizer.json")
    stops = {tokenizer.eos_token}
    for ids in (model.get("eos_token_id") for model in models):
        stops |= {i for i in (ids if isinstance(ids, list) else [ids]) if i is not None and i < tokenizer.vocab_size}
    if "chat_template" in config:  # the token that it puts after a reply, which a base model's config may not list
        ids, marks = chat.encode([chat.Message("user", "Hi"), chat.Message("assistant", "Hello", True)], tokenizer)
        stops.update([i for i, learned in zip(ids, marks) if learned and i in tokenizer.special_tokens][-1:])
    usual = next((name for name in END_TOKENS if tokenizer.backend.token_to_id(name) is not None), None)
    if "chat_template" in config or tokenizer.start or len(stops) > 1 or end != usual:
        config = {"eos_token": end, "pad_token": end, **config, "stop_tokens": sorted(stops)}
        return SubwordTokenizer(file, config), layout
    # A config would say nothing new, and would set this tokenizer apart from the same one in a run.
    is_bytes = tokenizer.vocab_size == 256 and tokenizer.backend.get_vocab() == byte_definition()["model"]["vocab"]
    return ByteTokenizer() if is_bytes else SubwordTokenizer(file), layout


def tokenizer_files(tokenizer: Tokenizer, layout: int) -> dict[str, Any]:
    """An `AutoTokenizer` that gives our ids. Chat templates and TRL end a text by spelling the end token."""
    named = {name: tokenizer.config[name] for name in NAMED if name in tokenizer.config}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **(named or dict.fromkeys(NAMED[:3], tokenizer.special_tokens[tokenizer.eos_token])),
        "add_bos_token": bool(tokenizer.start),
        "clean_up_tokenization_spaces": False,
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": chat.template_of(tokenizer, layout),
    }
    return {"tokenizer.json": definition(tokenizer), "tokenizer_config.json": config}


def definition(tokenizer: Tokenizer) -> dict[str, Any]:
    """A tokenizer.json that gives our ids, and adds no token but the BOS token of a model that expects one."""
    if not isinstance(tokenizer, SubwordTokenizer):
        return byte_definition()
    return json.loads(tokenizer.backend.to_str()) | ({} if tokenizer.start else {"post_processor": None})


def byte_definition() -> dict[str, Any]:
    """Byte-level BPE with no merges. That format spells a visible byte as itself, and the others from U+0100 on."""
    invisible = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    vocabulary = {chr(256 + invisible.index(byte) if byte in invisible else byte): byte for byte in range(255)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": 255, "content": BYTES_END, "special": True, **matching}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary | {BYTES_END: 255}, "merges": []},
    }


def is_sentencepiece(definition: dict[str, Any]) -> bool:
    """Whether it is of Llama 2's kind: BPE over the whole text, with a mark for each space and one at the start."""
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    is_marked = definition.get("normalizer") == {"type": "Sequence", "normalizers": steps}
    return is_marked and not definition["pre_tokenizer"] and bool(definition["model"].get("byte_fallback"))


def pre_tokenizer_name(definition: dict[str, Any]) -> str:
    """llama.cpp's name for the way that a tokenizer.json cuts text into words, or an error if it has none."""
    model, whole = definition["model"], definition.get("pre_tokenizer") or {}
    steps = whole.get("pretokenizers", [whole])
    if model["type"] != "BPE" or not any(step.get("type") == "ByteLevel" for step in steps):
        cause = "is no byte-level BPE"
    elif odd := [t["content"] for t in definition["added_tokens"] if t["lstrip"] or t["rstrip"] or t["single_word"]]:
        cause = f"finds the token {odd[0]!r} by the text around it (lstrip, rstrip or single_word)"
    elif definition.get("normalizer") not in (None, NFC) or any(step.get("add_prefix_space") for step in steps):
        cause = "changes a text before it cuts it"
    elif not model["merges"]:
        return "gpt-2"  # single bytes are the same wherever the words are cut
    elif name := PRE_TOKENIZERS.get((tuple(filter(None, map(_cut, steps))), bool(model.get("ignore_merges")))):
        return name
    else:
        cause = "cuts words in a way that llama.cpp does not know"
    raise ValueError(
        f"this model cannot be exported as GGUF, since its tokenizer {cause}; "
        "bytes, GPT-2's, Llama's and those of `palm-flash tokenizer` can be, and any can be exported to a folder"
    )


def _cut(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel":
        return "ByteLevel" if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    is_regex = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return step["pattern"].get("Regex", "other") if is_regex else "other"

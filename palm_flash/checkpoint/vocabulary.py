"""Our tokenizers as `transformers` and llama.cpp describe theirs."""

import json
from typing import Any

from palm_flash.data.tokenizer import SubwordTokenizer, Tokenizer

BYTES_END = "<|endoftext|>"  # byte 255 cannot go by its usual symbol: a special token "ÿ" would be found in text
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


def definition(tokenizer: Tokenizer) -> tuple[dict[str, Any], str]:
    """A tokenizer.json that gives our ids and adds no token, and how it spells the end token."""
    if isinstance(tokenizer, SubwordTokenizer):
        backend = tokenizer.backend
        return json.loads(backend.to_str()) | {"post_processor": None}, backend.id_to_token(tokenizer.eos_token)
    return byte_definition(), BYTES_END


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
        "bytes, GPT-2's and those of `palm-flash tokenizer` can be, and any can be exported to a folder"
    )


def _cut(step: dict[str, Any]) -> str | None:
    if step["type"] == "ByteLevel":
        return "ByteLevel" if step.get("use_regex", True) else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "Digits"
    is_regex = step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]
    return step["pattern"].get("Regex", "other") if is_regex else "other"

"""A folder that `transformers` loads with no custom code, and reading one back. `gguf_file` writes for llama.cpp."""

import importlib.metadata
import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from palm_flash.checkpoint.atomic import replacing
from palm_flash.checkpoint.cohere import cohere_settings, from_cohere, to_cohere
from palm_flash.checkpoint.folder import Saved, check_empty, check_metadata, read_json, read_tensors, write_tensors
from palm_flash.checkpoint.gguf_file import write_gguf
from palm_flash.checkpoint.vocabulary import byte_definition, definition
from palm_flash.data import chat
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer

LEAST_TRANSFORMERS = "4.48"  # earlier ones ignore head_dim
OURS = "palm_flash"  # a key of config.json for what Cohere's has no place for; `transformers` saves it again


def export(saved: Saved, folder: str | Path, seq_len: int = 2048) -> None:
    """Write `palm.saved()` to a new or empty folder, or to a new FILE.gguf. Other tools take `seq_len` as its limit."""
    folder = Path(folder).expanduser()
    if folder.suffix.lower() == ".gguf":
        return write_gguf(saved, folder, seq_len)
    check_empty(folder)
    config, tensors = to_cohere(saved)
    end = None if saved.tokenizer is None else saved.tokenizer.eos_token
    ids = {"bos_token_id": end, "eos_token_id": end}
    # A pad_token_id in the model's config would keep that token's embedding from learning.
    config |= ids | {"pad_token_id": None, "max_position_embeddings": seq_len}
    files = {
        "config.json": config | {"transformers_version": LEAST_TRANSFORMERS, OURS: {"metadata": saved.metadata}},
        "generation_config.json": ids | {"pad_token_id": end},
        **({} if saved.tokenizer is None else _tokenizer_files(saved.tokenizer, chat.layout_of(saved.metadata))),
    }
    with replacing(folder) as staging:
        write_tensors(staging / "model.safetensors", tensors)
        for name, content in files.items():
            (staging / name).write_text(json.dumps(content, indent=2) + "\n")
    installed = next(iter(importlib.metadata.distributions(name="transformers")), None)
    if installed and Version(installed.version) < Version(LEAST_TRANSFORMERS):
        warnings.warn(f"{folder} needs transformers {LEAST_TRANSFORMERS}, not {installed.version}", stacklevel=2)


def is_export(folder: Path) -> bool:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        raise ValueError(f"{folder} holds a PEFT adapter alone; save model.merge_and_unload(), and give that folder")
    return (folder / "config.json").is_file() and read_json(folder / "config.json").get("model_type") == "cohere"


def export_header(folder: Path) -> dict[str, Any]:
    """What the config.json of a model folder would say of this export."""
    config = read_json(folder / "config.json")
    with _as_palm(folder):
        metadata = config.get(OURS, {}).get("metadata", {})
        check_metadata(metadata, folder / "config.json")
        return {"kind": "palm", "config": cohere_settings(config), "metadata": metadata}


def read_export(folder: Path) -> Saved:
    """The PaLM in a folder that `export` wrote, or that `transformers` saved from it."""
    header, names = export_header(folder), {"model.safetensors"}
    with _as_palm(folder):
        if (index := folder / "model.safetensors.index.json").is_file() and not (folder / "model.safetensors").exists():
            names = {Path(name).name for name in read_json(index)["weight_map"].values()}
        theirs = {key: tensor for name in names for key, tensor in read_tensors(folder / name).items()}
        saved = Saved("palm", header["config"], from_cohere(header["config"], theirs), metadata=header["metadata"])
        return _with_tokenizer(saved, folder)


@contextmanager
def _as_palm(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise ValueError(f"the transformers model in {folder} cannot be read as a PaLM: {reason}") from error


def _tokenizer_files(tokenizer: Tokenizer, layout: int) -> dict[str, Any]:
    """An `AutoTokenizer` that gives our ids. Chat templates and TRL end a text by spelling the end token."""
    described, end = definition(tokenizer)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token"), end),
        "add_bos_token": False,
        "clean_up_tokenization_spaces": False,
        "padding_side": "left",
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": chat.template(layout),
    }
    return {"tokenizer.json": described, "tokenizer_config.json": config}


def _with_tokenizer(saved: Saved, folder: Path) -> Saved:
    """`saved` with the folder's tokenizer, and the chat layout of its template."""
    if not (file := folder / "tokenizer.json").is_file():
        return saved
    described, in_bytes = json.loads(file.read_bytes()), byte_definition()
    is_bytes = described["model"]["vocab"] == in_bytes["model"]["vocab"] and len(described["added_tokens"]) == 1
    tokenizer = load_tokenizer("bytes" if is_bytes else file)
    config = read_json(path) if (path := folder / "tokenizer_config.json").is_file() else {}
    if config.get("eos_token", end := definition(tokenizer)[1]) != end:
        raise ValueError(f"its end token is {config['eos_token']!r}, and palm-flash would take {end!r}")
    path = folder / "chat_template.jinja"
    template = path.read_text(encoding="utf-8") if path.is_file() else config.get("chat_template")
    layout = chat.layout_of_template(template)
    if layout is None and template is not None:
        warnings.warn(f"{folder} has a chat template of its own, and palm-flash will use its own layout", stacklevel=2)
    changed = {"chat": layout} if layout not in (None, chat.layout_of(saved.metadata)) else {}
    return replace(saved, tokenizer=tokenizer, metadata=saved.metadata | changed)

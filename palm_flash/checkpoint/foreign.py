"""Reading a folder of `transformers`: public weights, or an export of ours. No code in it is ever run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from palm_flash.checkpoint.families import OURS, from_config, weight_key
from palm_flash.checkpoint.folder import Saved, check_metadata, read_json, read_tensors
from palm_flash.checkpoint.portable import OUTER, interleaved, joined, modules_of
from palm_flash.checkpoint.state_dict import check_dtypes
from palm_flash.checkpoint.vocabulary import read_tokenizer
from palm_flash.data import chat
from palm_flash.layers.config import PaLMConfig

INDEX = "model.safetensors.index.json"
USUAL_LENGTH = 2048  # a model may allow 131,072 tokens, which is no default for the size of a cache or a window


def is_foreign(folder: Path) -> bool:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        raise ValueError(f"{folder} holds a PEFT adapter alone; save model.merge_and_unload(), and give that folder")
    return (folder / "config.json").is_file() and "model_type" in read_json(folder / "config.json")


def foreign_header(folder: Path) -> dict[str, Any]:
    """What the config.json of a model folder would say of this one."""
    theirs = read_json(folder / "config.json")
    with _as_palm(folder):
        config = from_config(theirs)
        is_export = OURS in theirs or (config.parallel_block and config.kv_heads == 1)  # the first ones had no key
        metadata = theirs.get(OURS, {}).get("metadata", {}) if is_export else _public_metadata(folder, theirs)
        check_metadata(metadata, folder / "config.json")
    settings: dict[str, Any] = config.arguments() | {"finetune_scopes": {}, "default_scope": None}
    return {"kind": "palm", "config": settings, "metadata": metadata}


def read_foreign(folder: Path, dtype: torch.dtype, device: str) -> Saved:
    header = foreign_header(folder)
    config = PaLMConfig(**{name: header["config"][name] for name in PaLMConfig.__dataclass_fields__})
    with _as_palm(folder):
        (tokenizer, layout), metadata = read_tokenizer(folder), header["metadata"]
        if layout not in (None, chat.layout_of(metadata)):
            metadata |= {"chat": layout}
        tensors = _weights(folder, config, dtype, device)
    return Saved("palm", header["config"], tensors, tokenizer, metadata=metadata, owns_tensors=True)


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights."""
    if (folder / "model.safetensors").exists() or not (folder / INDEX).is_file():
        return ["model.safetensors"]
    with _as_palm(folder):
        return sorted({Path(name).name for name in read_json(folder / INDEX)["weight_map"].values()})


def _weights(folder: Path, config: PaLMConfig, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
    """Our state dict. A file is mapped anew for each block, so that the pages that were read do not stay in memory."""
    if not any(folder.glob("*.safetensors")):
        raise ValueError("it has no .safetensors file; load it in transformers, and call save_pretrained")
    shards = {key: folder / name for name in shard_names(folder) for key in read_tensors(folder / name)}

    def take(parts: list[str], block: int | None = None) -> dict[str, Tensor]:
        paths = {key: shards.pop(key) for key in (weight_key(part, block) for part in parts)}
        files = {path: read_tensors(path) for path in set(paths.values())}
        check_dtypes(found := {key: files[path][key] for key, path in paths.items()}, folder)
        return {part: tensor.to(device) for part, tensor in zip(parts, found.values())}

    outer = [
        part for part in OUTER.values() if part != "head" or not config.tie_embeddings or weight_key(part) in shards
    ]
    ours = {f"{module}.weight": t.to(dtype, copy=True) for module, t in zip(OUTER, take(outer).values())}
    if config.tie_embeddings and (head := ours.pop("output_emb.weight", None)) is not None:  # noqa: SIM102
        if not head.is_meta and not torch.equal(head, ours["token_emb.weight"]):
            raise ValueError("it has tie_word_embeddings=True, and yet its lm_head differs from its embed_tokens")
    for key in ours.keys() - {"norm.weight"}:
        ours[key] /= config.embed_scale
    parts = [part for each in modules_of(config).values() for part in each] + ["q_norm", "k_norm"] * config.qk_rmsnorm
    for i in range(config.depth):
        block = take(parts, i)
        if config.parallel_block:
            block = interleaved({part: t.float() for part, t in block.items()}, config.dim_head, undo=True)
        ours |= {f"layers.{i}.{key}": tensor.to(dtype) for key, tensor in joined(block, config).items()}
    if rest := [key for key in shards if not key.endswith("rotary_emb.inv_freq")]:  # which follows from the config
        raise ValueError(f"it holds {min(rest)!r}, which a PaLM has no place for")
    return ours


def _public_metadata(folder: Path, theirs: dict[str, Any]) -> dict[str, Any]:
    """Its "base" says where the weights came from, and goes along into every model that is trained from them."""
    cached = re.search(r"models--([^/]+)/snapshots/", f"{folder.absolute().as_posix()}/")  # the Hub client's layout
    base = {"model": cached[1].replace("--", "/", 1) if cached else folder.resolve().name}
    card = path.read_text("utf-8-sig", "replace") if (path := folder / "README.md").is_file() else ""
    front = card.partition("\n---")[0] if card.startswith("---") else ""
    base |= re.findall(r"^(license(?:_name|_link)?): *[\"']?([^\s\"']+)", front, re.MULTILINE)
    length = theirs.get("max_position_embeddings") or USUAL_LENGTH
    facts = {"chat": chat.LAYOUT, "end_token_trained": True, "trained_length": min(length, USUAL_LENGTH)}
    return facts | {"base": base | {"context_length": length}}


@contextmanager
def _as_palm(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise ValueError(f"the transformers model in {folder} cannot be read as a PaLM: {reason}") from error

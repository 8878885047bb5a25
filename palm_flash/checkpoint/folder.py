"""The model folder: config.json, model.safetensors and perhaps tokenizer.json. Nothing in it is ever unpickled."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from palm_flash.checkpoint.atomic import current
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Saved:
    kind: str  # "palm" or "reward"
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer | None = None


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    try:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, path)
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); restore it from a copy") from error


def read_header(path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    """One of our JSON files, once its format version is known to be readable."""
    try:
        header = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); restore it from a copy") from error
    if not isinstance(header, dict) or not isinstance(header.get("format_version"), int):
        raise ValueError(f"{path} has no format_version, so palm-flash did not write it")
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format_version {header['format_version']}; upgrade palm-flash to read it")
    if missing := [name for name in required if name not in header]:
        raise ValueError(f"{path} lacks {missing[0]!r}; restore it from a copy")
    return header


def write_model(folder: Path, saved: Saved) -> None:
    """Write into a staging folder; `atomic.replacing` makes it a save."""
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", saved.tensors)
    tokenizer = None if saved.tokenizer is None else saved.tokenizer.save(folder)
    header = {"format_version": FORMAT_VERSION, "kind": saved.kind, "config": saved.config, "tokenizer": tokenizer}
    (folder / "config.json").write_text(json.dumps(header, indent=2) + "\n")


def read_model(path: Path) -> Saved:
    """Read a model folder, or the one in a run folder."""
    folder = current(path / "model") if current(path / "model").is_dir() else current(path)
    header = read_header(current(folder / "config.json"), ("kind", "config", "tokenizer"))
    name = header["tokenizer"]
    tokenizer = name and load_tokenizer("bytes" if name == "bytes" else current(folder / "tokenizer.json"))
    return Saved(header["kind"], header["config"], read_tensors(current(folder / "model.safetensors")), tokenizer)

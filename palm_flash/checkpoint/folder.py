"""The model folder: config.json, model.safetensors and perhaps tokenizer.json. Nothing in it is ever unpickled."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from palm_flash.checkpoint.atomic import WRITING, current
from palm_flash.data.tokenizer import SubwordTokenizer, Tokenizer, load_tokenizer
from palm_flash.layers.config import ABLATIONS

FORMAT_VERSION = 2  # of runs. A model is written in the lowest version that holds it
NEWEST_VERSION = 3  # of a model with one of the ABLATIONS, or with a tokenizer that has a config
MAX_HEADER_BYTES = 2**24
PROJECTIONS = (".proj_in", ".proj_out", ".ff_in", ".ff_out")  # the layers that may be stored in int8


@dataclass(frozen=True)
class Saved:
    kind: str  # "palm" or "reward"
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer | None = None
    architecture: str | None = None  # the user's class, as MODULE:CLASS. It is a name, and is never imported
    metadata: dict[str, Any] = field(default_factory=dict)  # facts from training, such as the chat layout
    edit: Callable[[], str | None] = lambda: None  # how the live model differs from the PaLM that we ship
    swapped: str | None = None  # a layer that the model's class would not build again
    owns_tensors: bool = False  # they are mapped to no file and belong to no model, so they need no copy


def int8_names(tensors: dict[str, Tensor]) -> list[str]:
    """The layers that are stored in int8."""
    keys = (key.rpartition(".") for key, tensor in tensors.items() if tensor.dtype == torch.int8)
    return [name for name, _, part in keys if part == "weight" and name.endswith(PROJECTIONS)]


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in plain.items()}
    for name in plain.keys() - owners.values():  # tied weights are written once for each name
        plain[name] = plain[name].clone()
    try:
        save_file(plain, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"could not write {path.name} ({error}); any earlier save is untouched") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private to its owner, whatever the umask


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Tensors that are mapped to the file: copy those that are to be kept."""
    try:
        return load_file(_present(path))
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short ({error}); restore it from a copy") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a small JSON file. Any other value gives an empty one."""
    if _present(path).stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(f"{path} is over {MAX_HEADER_BYTES >> 20} MiB, so palm-flash did not write it")
    try:
        # PyTorch takes a huge float as a factor, but no integer beyond 64 bits.
        header = json.loads(path.read_bytes(), parse_int=lambda text: int(text) if int(text) < 2**64 else float(text))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}); restore it from a copy") from error
    return header if isinstance(header, dict) else {}


def read_header(path: Path, required: tuple[str, ...]) -> dict[str, Any]:
    """One of our JSON files, once its format version is known to be readable."""
    header = read_json(path)
    if not isinstance(header.get("format_version"), int):
        raise ValueError(f"{path} has no format_version, so palm-flash did not write it; give a palm-flash folder")
    if header["format_version"] > NEWEST_VERSION:
        raise ValueError(f"{path} has format_version {header['format_version']}; upgrade palm-flash to read it")
    if missing := [name for name in required if name not in header]:
        raise ValueError(f"{path} lacks {missing[0]!r}; restore it from a copy")
    return header


def write_model(folder: Path, saved: Saved) -> None:
    """Write into a staging folder; `atomic.replacing` makes it a save."""
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", saved.tensors)
    tokenizer = None if saved.tokenizer is None else saved.tokenizer.save(folder)
    optional = {"class": saved.architecture, "swapped": saved.swapped, "metadata": saved.metadata}
    if int8_names(saved.tensors):  # any byte is a valid int8 weight, so damage would show in nothing else
        optional |= {"quantization": "int8", "sha256": file_hash(folder / "model.safetensors")}
    optional["tokenizer_config"] = dict(saved.tokenizer.config) if saved.tokenizer else None
    added = {name: value for name, value in optional.items() if value}
    is_newest = "tokenizer_config" in added or saved.config.get("palm", saved.config).keys() & ABLATIONS
    version = NEWEST_VERSION if is_newest else 2 if added else 1
    header = {"format_version": version, "kind": saved.kind, "config": saved.config, "tokenizer": tokenizer} | added
    (folder / "config.json").write_text(json.dumps(header, indent=2) + "\n")


def model_folder(path: Path) -> Path:
    """`path` itself, or the model folder in a run folder."""
    folder = current(path / "model") if _holds(path / "model", "config.json") else current(path)
    if not _holds(folder, "config.json"):
        if _holds(path, "summary.json") and (cause := read_json(current(path / "summary.json")).get("diverged")):
            raise ValueError(f"{path} has no model: {cause}")
        raise FileNotFoundError(
            f"{path} holds no config.json or model/config.json; give a model folder or a run folder"
        )
    return folder


def read_model(path: Path) -> Saved:
    """What a model folder or run folder holds. The tensors are mapped to the file: copy those that are to be kept."""
    folder = model_folder(path)
    header = read_model_header(current(folder / "config.json"))
    tokenizer = load_tokenizer("bytes") if header["tokenizer"] == "bytes" else None
    if header["tokenizer"] == "tokenizer.json":
        tokenizer = SubwordTokenizer(_present(current(folder / "tokenizer.json")), header.get("tokenizer_config"))
    tensors = read_tensors(weights := current(folder / "model.safetensors"))
    if (stated := header.get("quantization")) != ("int8" if int8_names(tensors) else None):
        raise ValueError(
            f"{folder}'s config.json is of {'a quantized' if stated else 'an unquantized'} model, and its "
            "model.safetensors is not; restore both from one copy, or quantize the model again"
        )
    if "sha256" in header and header["sha256"] != file_hash(weights):
        raise ValueError(
            f"{weights} is damaged, or is another model's: it lacks the sha256 in config.json; "
            "restore both from one copy, or quantize the model again"
        )
    own = {"architecture": header.get("class"), "metadata": header.get("metadata", {})}
    return Saved(header["kind"], header["config"], tensors, tokenizer, **own, swapped=header.get("swapped"))


def read_model_header(path: Path) -> dict[str, Any]:
    header = read_header(path, ("kind", "config", "tokenizer"))
    known = header["kind"] in ("palm", "reward") and header["tokenizer"] in (None, "bytes", "tokenizer.json")
    if not known or not isinstance(header["config"], dict):
        raise ValueError(f"{path} has an invalid kind, config or tokenizer; restore it from a copy")
    kinds = {"class": str, "swapped": str, "metadata": dict, "quantization": str, "tokenizer_config": dict}
    for name, kind in kinds.items():
        if not isinstance(header.get(name, kind()), kind):
            raise ValueError(f"{path} has an invalid {name}; restore it from a copy")
    if header.get("quantization", "int8") != "int8":
        raise ValueError(f"{path} has the unknown quantization {header['quantization']!r}; upgrade palm-flash")
    check_metadata(header.get("metadata", {}), path)
    return header


def check_metadata(metadata: dict[str, Any], path: Path) -> None:
    """Of the keys that we read. Any other is the user's."""
    for name, kind in (("chat", int), ("trained_length", int), ("end_token_trained", bool), ("base", dict)):
        if name in metadata and (type(metadata[name]) is not kind or (kind is int and metadata[name] < 1)):
            raise ValueError(f"{path} has the invalid metadata {name}={metadata[name]!r:.40}; restore it from a copy")


def check_replaceable(folder: Path, tokenizer: Tokenizer | None) -> None:
    """Raise unless a model saved to `folder` would replace nothing but an earlier model of ours."""
    in_run = folder.resolve().name == "model" and _holds(folder.resolve().parent / "state", "progress.json")
    if in_run or _holds(folder / "state", "progress.json") or _holds(folder / "model", "config.json"):
        raise FileExistsError(f"{folder} belongs to a run, or has a model in model/; save to another folder")
    _check_hides_no_model(folder)
    advice = "that a save would replace; save to another folder"
    if _holds(folder, "config.json") or _holds(folder, "model.safetensors"):
        try:
            read_model_header(current(current(folder) / "config.json"))
        except (ValueError, FileNotFoundError) as error:
            raise FileExistsError(f"{folder} holds a foreign, newer or damaged model {advice}") from error
    elif isinstance(tokenizer, SubwordTokenizer) and _holds(folder, "tokenizer.json"):  # noqa: SIM102
        if not tokenizer.same_file(SubwordTokenizer(folder / "tokenizer.json", tokenizer.config)):
            raise FileExistsError(f"{folder} holds another tokenizer.json {advice}")


def check_empty(folder: Path) -> None:
    """Raise unless `folder` is new, or holds nothing but what a killed write left."""
    if folder.exists() and (not folder.is_dir() or any(entry.name != WRITING for entry in folder.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder; write to another")
    _check_hides_no_model(folder)


def _check_hides_no_model(folder: Path) -> None:
    """A folder that has a model/ is read as a run, and the model beside that would never be opened again."""
    if folder.resolve().name == "model" and _holds(parent := folder.resolve().parent, "model.safetensors"):
        raise FileExistsError(f"a model in {folder} would hide the one in {parent}; write to another folder")


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _holds(folder: Path, name: str) -> bool:
    return current(current(folder) / name).exists()


def _present(path: Path) -> Path:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; restore it from a copy")
    return path

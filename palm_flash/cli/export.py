"""The export command."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from palm_flash.checkpoint.export import export
from palm_flash.checkpoint.folder import read_json
from palm_flash.cli.flags import parse
from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.runs.folder import trained_length
from palm_flash.runs.ownership import has_checkpoint
from palm_flash.tasks.shared.loading import load_for_text
from palm_flash.waiting import waiting_for


@dataclass(frozen=True, kw_only=True)
class Conversion:
    model: str
    """A run folder, a model folder or a Hugging Face Hub id."""
    out: str
    """The folder to write, which must be new or empty."""
    tokenizer: str | None = None
    """Only for a model saved without a tokenizer: bytes, a tokenizer.json, its folder or a Hugging Face Hub id."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""


@dataclass(frozen=True, kw_only=True)
class Export(Conversion):
    """Write a model and its tokenizer as a folder that transformers loads, or as a GGUF file for llama.cpp."""

    out: str
    """A new or empty folder for transformers, or a new file ending in .gguf for llama.cpp."""
    seq_len: int | None = None
    """The context length that other tools will assume. Unset: that of the public weights it started from, else the
    length that it was trained at, else 2048."""

    def __post_init__(self) -> None:
        check_range(self, "seq_len", 1, 2**24, whole=True)


def run_export(args: list[str]) -> None:
    flags = parse(Export, args, "export")
    palm, _ = load_for_text(PaLM, flags.model, flags.tokenizer, torch.device("cpu"), flags.model_class)
    trained = palm.metadata.get("base", {}).get("context_length") or palm.metadata.get("trained_length")
    length = flags.seq_len or trained or trained_length(flags.model) or 2048
    with waiting_for(f"{flags.out} to be written"):
        export(palm.saved(), flags.out, length, _runs(flags.model))
    if unused := [scope for scope in palm.scope_ranks() if scope != palm.default_scope]:
        print(f"Left out the LoRA scopes {unused}, which the model does not use by default", file=sys.stderr)
    print(f"Exported to {flags.out}", file=sys.stderr)


def _runs(source: str) -> list[dict[str, Any]]:
    """The summaries of the run in `source` and of the runs that it went on from, earliest first."""
    runs: list[dict[str, Any]] = []
    folder = Path(source).expanduser().absolute()
    while True:
        folder = folder.parent if folder.name == "model" and has_checkpoint(folder.parent) else folder
        summary = read_json(path) if (path := folder / "summary.json").is_file() else {}
        if summary in runs or not isinstance(config := summary.get("config"), dict):
            return runs
        runs.insert(0, summary)
        if not isinstance(start := config.get("start_from") or config.get("model"), str) or not start:
            return runs  # in pretraining, "model" holds the shape
        # Both paths were typed in the same working folder, which shows if the run still lies where it was written.
        out = Path(config.get("train", {}).get("out") or "").parts
        is_in_place = out and folder.parts[-len(out) :] == out and not Path(*out).is_absolute()
        folder = (folder.parents[len(out) - 1] if is_in_place else Path.cwd()) / Path(start).expanduser()

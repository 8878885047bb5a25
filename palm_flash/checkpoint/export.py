"""A folder that `transformers` loads with no custom code, and its model card. `gguf_file` writes for llama.cpp."""

import importlib.metadata
import json
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version
from torch import Tensor

from palm_flash.checkpoint.atomic import replacing
from palm_flash.checkpoint.families import FAMILIES, OURS, to_config, weight_key
from palm_flash.checkpoint.folder import Saved, check_empty, write_tensors
from palm_flash.checkpoint.gguf_file import write_gguf
from palm_flash.checkpoint.portable import interleaved, split
from palm_flash.checkpoint.vocabulary import tokenizer_files
from palm_flash.data import chat


def export(saved: Saved, folder: str | Path, seq_len: int = 2048, runs: Sequence[dict[str, Any]] = ()) -> None:
    """Write `palm.saved()` to a new or empty folder, or to a new FILE.gguf. Other tools take `seq_len` as its limit.

    The model card describes `runs`: the summaries of the runs that trained the model, earliest first.
    """
    folder, tokenizer = Path(folder).expanduser(), saved.tokenizer
    card = model_card(folder.name, saved.metadata.get("base", {}), runs)
    if folder.suffix.lower() == ".gguf":
        return write_gguf(saved, folder, seq_len, card)
    check_empty(folder)
    config, tensors = to_transformers(saved)
    end, least = tokenizer and tokenizer.eos_token, FAMILIES[config["model_type"]].least_transformers
    ids: dict[str, Any] = {"bos_token_id": tokenizer.start[0] if tokenizer and tokenizer.start else end}
    ids["eos_token_id"] = tokenizer.stop_tokens if tokenizer and tokenizer.stop_tokens[1:] else end
    # A pad_token_id in the model's config would keep that token's embedding from learning.
    config |= ids | {"pad_token_id": None, "max_position_embeddings": seq_len}
    files = {
        "config.json": config | {"transformers_version": least, OURS: {"metadata": saved.metadata}},
        "generation_config.json": ids | {"pad_token_id": end},
        **({} if tokenizer is None else tokenizer_files(tokenizer, chat.layout_of(saved.metadata))),
    }
    with replacing(folder) as staging:
        write_tensors(staging / "model.safetensors", tensors)
        (staging / "README.md").write_text(card, encoding="utf-8")
        for name, content in files.items():
            (staging / name).write_text(json.dumps(content, indent=2) + "\n")
    installed = next(iter(importlib.metadata.distributions(name="transformers")), None)
    if installed and Version(installed.version) < Version(least):
        warnings.warn(f"{folder} needs transformers {least}, not {installed.version}; upgrade it", stacklevel=2)


def to_transformers(saved: Saved) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and fp32 weights of a `transformers` model that gives the logits of `palm(tokens)`."""
    config, outer, blocks = split(saved)
    theirs = to_config(config)
    if theirs["model_type"] == "cohere":
        blocks = [interleaved(block, config.dim_head) for block in blocks]
    else:  # the others have no logit_scale
        outer["last_norm"] = outer["last_norm"] / config.embed_scale
    tensors = {weight_key(part, i): tensor for i, block in enumerate(blocks) for part, tensor in block.items()}
    return theirs, tensors | {weight_key(part): tensor for part, tensor in outer.items()}


def model_card(name: str, base: dict[str, Any], runs: Sequence[dict[str, Any]]) -> str:
    """A README.md in the Hub's format. Whatever a user has named is quoted as JSON, so that it stays text."""

    def quoted(values: dict[str, Any]) -> str:
        lines = (f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in values.items())
        return textwrap.indent("\n".join(lines), "    ")

    origin = {"base_model": base["model"]} if "/" in base.get("model", "") else {}  # the Hub takes only its own ids
    origin |= {key: value for key, value in base.items() if key.startswith("license")}
    front = textwrap.dedent(quoted({"pipeline_tag": "text-generation", "tags": ["palm-flash"], **origin}))
    parts = [
        f"---\n{front}\n---",
        "# A language model, exported by palm-flash",
        quoted({"name": name}),
        "## Base model",
    ]
    if base:
        parts += ["It started from these weights, whose licence applies to it.", quoted({"license": "unknown"} | base)]
    else:
        parts += ["It records no public weights that it started from."]
    for number, run in enumerate(runs, 1):
        settings = run["config"] | run["config"].get("train", {})
        results = {key: value for key, value in run.items() if not isinstance(value, dict) and key != "data"}
        parts += [f"## Training run {number}", "### Data", quoted({"data": run.get("data")}), "### Settings"]
        parts += [quoted({k: v for k, v in settings.items() if k != "train" and v not in (None, [], ())})]
        parts += ["### Results", quoted(results)]
    return (
        "\n\n".join(parts + ["No finished run was given, so its data and results are not recorded."] * (not runs))
        + "\n"
    )

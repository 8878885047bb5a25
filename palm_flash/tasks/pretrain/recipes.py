"""What each `--preset` trains, and how."""

import math
import re
from dataclasses import fields, replace
from typing import Any

from palm_flash.layers.config import PRESETS, PaLMConfig
from palm_flash.tasks.pretrain.config import PretrainConfig
from palm_flash.training.config import TrainConfig
from palm_flash.training.precision import pick_device

TOKENS_PER_WEIGHT = 20  # of the blocks, as in Hoffmann et al. 2022
# For its time, a model learns more with more blocks that are thinner, and with few large heads.
THIN = {"heads": 4, "dim_head": 128, "ff_mult": 2, "qk_rmsnorm": True, "muon_equalize": True}
# An article repeats its own words, so a long window pays. Short windows cost less, and teach as much at first.
ENWIK8 = THIN | {"data": "enwik8", "short_share": 0.6, "short_len": 1024}


def _recipe(shape: str, seq_len: int, **changes: Any) -> PretrainConfig:
    """Each change goes to the config that has a field of its name."""
    changes.update({"embed_scale": 8.0, "optimizer": "muon", "lr": 0.004} | changes)
    model = {field.name: changes.pop(field.name) for field in fields(PaLMConfig) if field.name in changes}
    train = {field.name: changes.pop(field.name) for field in fields(TrainConfig) if field.name in changes}
    return PretrainConfig(replace(PRESETS[shape], **model), TrainConfig(**train), seq_len=seq_len, **changes)


RECIPES = {
    "tiny": _recipe("tiny", 64, steps=100),
    "cpu": _recipe("tiny", 128, steps=700),  # on enwik8, scoring its 10 MB takes two cores two more minutes
    "1m": _recipe("1m", 128, steps=400),
    "30m": _recipe("30m", 1024, steps=5000),
    "55m": _recipe("55m", 2048, steps=5000),
    "1b": _recipe("1b", 2048, steps=20_000, batch_size=8, optimizer="adamw", lr=3e-4, warmup_steps=200),
    **{
        name: _recipe(name, 2048, steps=100_000, batch_size=512, optimizer="adamw", lr=1e-4, warmup_steps=1000)
        for name in ("8b", "62b", "540b")
    },
    # Tuned for a corpus of a few megabytes on an H100.
    "sprint": _recipe(
        "30m",
        1024,
        dim=256,
        depth=4,
        heads=4,
        qk_rmsnorm=True,
        seconds=3.0,
        batch_size=8,
        short_share=0.5,
        dropout=0.0,
        weight_decay=0.1,
    ),
    "minute": _recipe("30m", 1024, qk_rmsnorm=True, attn_dropout=0.125, seconds=59.5, dropout=0.13, weight_decay=0.4),
    # Tuned for about 100 megabytes of prose on an H100, with a --tokenizer of 16,384 tokens.
    "books": _recipe("30m", 2048, **THIN, depth=10, seconds=60.0, lr=0.003, weight_decay=0.25, embedding_decay=0.3),
    # For the whole of enwik8 on an H100.
    "enwik8-1min": _recipe(
        "30m", 4096, **ENWIK8, depth=12, seconds=60.0, rotary_base=1e6, lr=0.002, muon_lr=0.016, embedding_decay=0.1
    ),
    "enwik8": _recipe(
        "30m",
        4096,
        **ENWIK8 | {"heads": 6, "short_share": 0.5},
        tokenizer="bpe:8192",
        dim=768,
        depth=16,
        rotary_base=1e6,
        seconds=480.0,
        lr=0.0025,
        muon_lr=0.012,
        decay_share=0.8,
        dropout=0.07,
        weight_decay=0.55,
        embedding_decay=0.3,
    ),
    "enwik8-10min": _recipe(
        "30m",
        8192,
        **ENWIK8,
        depth=16,
        rotary_base=1e6,
        seconds=490.0,
        batch_size=12,
        lr=0.002,
        muon_lr=0.014,
        decay_share=0.8,
        dropout=0.0,
        weight_decay=0.3,
        embedding_decay=0.1,
    ),
    # By extrapolation: this has not been run.
    "enwik8-1h": _recipe(
        "30m",
        2048,
        depth=12,
        data="enwik8",
        seconds=3600.0,
        batch_size=32,
        muon_lr=0.01,
        dropout=0.12,
        weight_decay=0.05,
    ),
}


def by_depth(depth: int) -> PretrainConfig:
    """`--preset dN`: all else follows from the depth, scaled from d8. benchmarks/sweep.py checks the rates."""
    heads = -(-depth // 2)  # of 128 channels, so the width is about 64 a block
    shape = replace(PRESETS["30m"], depth=depth, dim=128 * max(heads, 1), heads=max(heads, 1), dim_head=128)
    tokens = TOKENS_PER_WEIGHT * (shape.matrix_weights - shape.dim * shape.num_tokens)
    batch_size = 2 ** round(math.log2(32 * (tokens / 6e8) ** 0.4))  # longer runs bear larger batches
    rate = (batch_size / 32 * 512 / shape.dim) ** 0.5
    sizes = {name: getattr(shape, name) for name in ("depth", "dim", "heads", "dim_head")}
    rates = {"lr": round(0.004 * rate, 5), "muon_lr": round(0.02 * rate, 4)}
    return _recipe(
        "30m", 1024, **sizes, **rates, qk_rmsnorm=True, muon_equalize=True, tokens=tokens, batch_size=batch_size
    )


def recipe(name: str | None = None, device: str = "auto", data: str | None = None) -> PretrainConfig:
    """The named recipe, or the one that suits the device and the data."""
    name = name or ("cpu" if pick_device(device).type != "cuda" else "enwik8-1min" if data == "enwik8" else "30m")
    if dial := re.fullmatch(r"d(\d{1,9})", name):
        return by_depth(int(dial[1]))
    if name not in RECIPES:
        raise ValueError(f"no preset {name!r}; choose from {', '.join(RECIPES)}, or dN for a depth, such as d12")
    return RECIPES[name]

"""What each `--preset` trains, and how."""

from dataclasses import replace
from typing import Any

from palm_flash.layers.config import PRESETS
from palm_flash.tasks.pretrain import PretrainConfig
from palm_flash.training.config import TrainConfig
from palm_flash.training.precision import pick_device


def _recipe(shape: str, seq_len: int, **train: Any) -> PretrainConfig:
    model = replace(PRESETS[shape], embed_scale=8.0)
    settings: dict[str, Any] = {"optimizer": "muon", "lr": 0.004} | train
    return PretrainConfig(model, TrainConfig(**settings), seq_len=seq_len)


RECIPES = {
    "tiny": _recipe("tiny", 64, steps=100),
    "1m": _recipe("1m", 128, steps=400),
    "30m": _recipe("30m", 1024, steps=5000),
    "55m": _recipe("55m", 2048, steps=5000),
    "1b": _recipe("1b", 2048, steps=20_000, batch_size=8, optimizer="adamw", lr=3e-4, warmup_steps=200),
    **{
        name: _recipe(name, 2048, steps=100_000, batch_size=512, optimizer="adamw", lr=1e-4, warmup_steps=1000)
        for name in ("8b", "62b", "540b")
    },
}


def recipe(name: str | None = None, device: str = "auto") -> PretrainConfig:
    """The named recipe, or the one that suits the device."""
    name = name or ("30m" if pick_device(device).type == "cuda" else "1m")
    if name not in RECIPES:
        raise ValueError(f"no preset {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]

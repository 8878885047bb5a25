from dataclasses import replace

import pytest
from support import ROOT

from palm_flash.tasks.pretrain.recipes import recipe


@pytest.fixture
def config(tmp_path):
    """Makes small pretraining configs. A keyword goes to whichever of the three configs has that field."""

    def make(out="run", **changes):
        base = recipe("tiny")
        defaults = {
            "data": str(ROOT / "LICENSE"),
            "dim": 32,
            "dim_head": 16,
            "seq_len": 16,
            "sample_tokens": 0,
            "dropout": 0.1,
            "weight_decay": 0.1,
        }
        defaults |= {
            "out": out and str(tmp_path / out),
            "steps": 10,
            "batch_size": 4,
            "device": "cpu",
            "warmup_steps": 2,
        }
        model, train, own = (
            {k: v for k, v in (defaults | changes).items() if hasattr(part, k)}
            for part in (base.model, base.train, base)
        )
        return replace(base, model=replace(base.model, **model), train=replace(base.train, **train), **own)

    return make


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes longer than these runs do. The command line's tests keep it."""
    monkeypatch.setattr("palm_flash.runs.monitor.Monitor.draw_curves", lambda self: None)

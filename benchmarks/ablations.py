"""The PaLM paper's two ablations, in equal training time: serial blocks, and multi-head attention.

    python benchmarks/ablations.py --preset books --data novels.txt.bz2 --tokenizer DIR --seconds 30

All flags go to `pretrain`. Each result has the validation bits per byte, the speed of training, and the speed of
sampling in bf16, for 64 responses of 512 tokens to prompts of 128.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from generation import throughput
from harness import Contender, save, take_turns

from palm_flash.cli.pretrain import pretrain_config
from palm_flash.tasks.pretrain import PretrainConfig, pretrain, pretraining_loop

QUIET = ["--out", "None", "--sample-tokens", "0", "--eval-every", "1000000000"]
FIGURES = ("valid_bpb", "parameters", "steps", "tokens_per_second")


def trained(config: PretrainConfig) -> Iterator[dict[str, float] | None]:
    loop = pretraining_loop(config)
    loop.train_step(0.0)  # this compiles the kernels, while the other variants compile theirs
    sampling = throughput("ours", loop.task.model.config, batch=64, count=512)
    next(sampling)
    del loop
    yield None
    summary = pretrain(config)
    yield {name: summary[name] for name in FIGURES} | {"sampled_per_second": next(sampling)["tokens_per_second"]}


def contenders(flags: list[str]) -> dict[str, Contender]:
    config = pretrain_config([*QUIET, *flags])
    variants = {"paper": {}, "serial": {"parallel_block": False}, "multi-head": {"kv_heads": config.model.heads}}
    return {
        f"Pretraining/{name}": partial(trained, replace(config, model=replace(config.model, **changes)))
        for name, changes in variants.items()
    }


if __name__ == "__main__":
    save(Path("runs/ablations.json"), take_turns(contenders(sys.argv[1:])))

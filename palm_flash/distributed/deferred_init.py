"""Initialising a model that no device could hold whole.

The model is built on the meta device, and each call that would have filled a weight is noted. Once it is sharded,
every process repeats those calls on one whole weight at a time, and keeps its rows. So a seed gives the same model on
any number of processes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from palm_flash.distributed import shards

FILLS = (nn.init.normal_, nn.init.kaiming_uniform_, Tensor.fill_, Tensor.zero_)


class DeferredInit(TorchFunctionMode):
    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self.calls: list[tuple] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        with torch.device("meta"), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if func not in FILLS:
            return func(*args, **options)
        weight = args[0] if args else options.pop("tensor")
        self.calls.append((weight, func, args[1:], options))
        return weight

    def replay(self, weights: dict[Tensor, Tensor]) -> None:
        """`weights` maps each meta weight to the sliced one that took its place."""
        assert weights.keys() == {call[0] for call in self.calls}, "a weight is filled by a call that FILLS lacks"
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(self.seed)
            for weight, func, args, options in self.calls:
                whole = func(torch.empty_like(weight, device=self.device), *args, **options)
                shards.fill(weights[weight], [whole])

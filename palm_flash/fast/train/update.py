"""What holds only while our own training step runs a model: its blocks may be compiled, and its weights are cast."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class StepOptions:
    compiles: str = "none"  # which blocks: "all", "none", or those that run their "own" code
    casts: Mapping[Tensor, Tensor] = field(default_factory=dict)  # 16-bit copies that the optimizer keeps up to date
    is_graphed: bool = False  # launches are free, so work can be spread over streams

    def master(self, weight: Tensor) -> Tensor:
        """What is to take the gradient of `weight`: itself, or a copy from which the optimizer will collect it."""
        copy = self.casts.get(weight)
        return copy if copy is not None and copy.requires_grad and weight.requires_grad else weight

    def cast(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """`weight.to(dtype)`, for code that takes no gradient through it."""
        copy = self.casts.get(weight)
        return copy.detach() if copy is not None and copy.dtype == dtype else weight.detach().to(dtype)


NO_STEP = StepOptions()


@contextmanager
def updating(
    models: Iterable[nn.Module], compiles: str, casts: Mapping[Tensor, Tensor], is_graphed: bool = False
) -> Iterator[None]:
    """Set the `step_options` of every PaLM in `models`."""
    modules = (module for model in models for module in model.modules())
    before = {module: vars(module).get("step_options") for module in modules if hasattr(type(module), "step_options")}
    for palm in before:
        vars(palm)["step_options"] = StepOptions(compiles, casts, is_graphed)
    try:
        yield
    finally:
        for palm, options in before.items():
            if options is None:
                del vars(palm)["step_options"]
            else:
                vars(palm)["step_options"] = options

"""What PyTorch hangs on a module from outside: hooks, FSDP2's class and the training mode."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.modules.module as torch_module
from torch import Tensor, nn

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}") for name in HOOKS]
_hook_groups = operator.itemgetter(*HOOKS)


class LatestValue:
    """Holds a tensor that a module's `forward` computes on the side, such as a term of an auxiliary loss.

    Assign to its `value`. A tensor that is assigned to the module itself counts as a change to the model, which rules
    out CUDA graphs, and its gradient history stops `copy.deepcopy`. A copy of this holder starts empty.
    """

    value: Tensor

    def __reduce__(self) -> tuple:
        return LatestValue, ()


class GradientMask:
    """A tensor hook that only multiplies the gradient. A graph can replay that, so it counts as no hook."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        return gradient * self.mask


def is_sharded(module: nn.Module) -> bool:
    """FSDP2 gives a module a class of its own, and hooks that gather its weights while it is called."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def own_class(module: nn.Module) -> type:
    return type(module).__bases__[1] if is_sharded(module) else type(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call runs other code than the class's `forward`, and PyTorch's own sharding."""
    state = vars(module)
    found = any(groups := _hook_groups(state))
    if found and is_sharded(module):
        homes = (getattr(hook, "__module__", "") for group in groups for hook in group.values())
        found = not all(home.startswith("torch.distributed") for home in homes)
    return found or any(GLOBAL_HOOKS) or "forward" in state or any(map(has_gradient_hooks, module._parameters.values()))


def has_gradient_hooks(weight: Tensor | None) -> bool:
    if weight is None or not (weight._backward_hooks or weight._post_accumulate_grad_hooks):
        return False
    kinds = set(map(type, (weight._backward_hooks or {}).values()))
    return bool(weight._post_accumulate_grad_hooks or kinds - {GradientMask})


def first_hook(model: nn.Module) -> str | None:
    return next((f"{name or 'the model'} has a hook" for name, m in model.named_modules() if has_hooks(m)), None)


@contextmanager
def hooks_lifted(model: nn.Module) -> Iterator[None]:
    """For a pass of our own, which the user's forward hooks should not see."""
    held = [(vars(module), name, vars(module)[name]) for module in model.modules() for name in HOOKS[:2]]
    for state, name, hooks in held:
        state[name] = type(hooks)()
    try:
        yield
    finally:
        for state, name, hooks in held:
            state[name] = hooks


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off, and afterwards give each module the mode it had."""
    was_training = [module for module in model.modules() if module.training]
    for module in was_training:
        module.training = False
    try:
        yield
    finally:
        for module in was_training:
            module.training = True
        # Autocast keeps its casts of weights. Made without gradients and reused with them, they would cut the graph.
        torch.clear_autocast_cache()

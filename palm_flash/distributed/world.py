"""The processes that train together. With one process, all of this does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from palm_flash.waiting import waiting_for

if TYPE_CHECKING:
    from palm_flash.training.config import TrainConfig

Item = TypeVar("Item")
_started_here = False  # a group that the caller started is the caller's to end


def join(config: "TrainConfig", device: torch.device) -> None:
    """Under torchrun, meet the other processes, unless that has been done."""
    global _started_here
    if joined() or "RANK" not in os.environ or (os.environ.get("WORLD_SIZE", "1") == "1" and config.parallel != "fsdp"):
        return
    # With gloo beside NCCL, the hosts can agree on something while their GPUs still work.
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with waiting_for("the other processes to start"):
        dist.init_process_group(backend, timeout=timedelta(seconds=config.timeout))
    _started_here = True


def leave() -> None:
    """Undo `join` after a run that ended well. After a failure this could wait for a process that is gone."""
    global _started_here
    if _started_here:
        # A gloo thread that holds a Python tensor as the interpreter ends aborts the process. A barrier has none.
        dist.barrier(device_ids=[torch.cuda.current_device()] if "nccl" in dist.get_backend() else None)
        dist.destroy_process_group()
        _started_here = False


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def size() -> int:
    return dist.get_world_size() if joined() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def total(tensor: Tensor) -> Tensor:
    """The sum over all processes."""
    if size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def gather(work: Callable[[], Item]) -> list[Item]:
    """What `work` returns in each process. If it meets a user's mistake or a full disk in one, all raise that."""
    if size() == 1:
        return [work()]
    outcomes: list[Any] = [None] * size()
    try:
        outcome: Any = work()
    except (ValueError, OSError) as error:  # a subclass with its own constructor may not survive pickling
        outcome = error if type(error).__module__ == "builtins" else ValueError(str(error))
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_first(work: Callable[[], Item]) -> Item:
    """Run `work` in the first process, while the others wait for its result."""
    return gather(lambda: work() if rank() == 0 else None)[0]  # type: ignore[return-value]


@contextmanager
def first_enters(context: AbstractContextManager) -> Iterator[None]:
    """All processes run the block, and the first runs it inside `context`, such as a lock or a commit."""
    with ExitStack() as stack:
        on_first(lambda: stack.enter_context(context))
        yield
        on_first(stack.close)


def share(items: Sequence[Item], parts: int = 1, team: int = 1) -> list[Sequence[Item]]:
    """This process's share of `items`, cut into `parts` runs whose sizes differ by at most one.

    `team` is the size of a context-parallel group, whose processes all get the same share.
    """
    pieces, first = size() // team * parts, rank() // team * parts
    return [items[i * len(items) // pieces : (i + 1) * len(items) // pieces] for i in range(first, first + parts)]

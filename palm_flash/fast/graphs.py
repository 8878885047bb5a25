"""CUDA graphs: record the kernels of some work once, and replay them with one launch.

A replay runs no Python. So work is recorded only if its Python does nothing but launch kernels, and a recording is
dropped when the model that it was made from changes.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from palm_flash.fast import source
from palm_flash.layers.config import PaLMConfig
from palm_flash.runtime.modules import GLOBAL_HOOKS, HOOKS, first_hook, has_gradient_hooks

Result = TypeVar("Result")
Batches = list[dict[str, Tensor]]
CHANGES_ITSELF = "the model's code changes its own attributes"
_MODULE_STATE = {*vars(nn.Module()), "step_options"} - {"training"}


@functools.cache
def side_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """Streams are kept, since cuBLAS holds a workspace for each that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def recording_stream() -> Iterator[None]:
    """Work on the one stream that graphs are recorded on, in order with the current stream.

    Recording cannot use the default stream, and must find its own warmed up. Autocast's cache is off, since a cast
    from outside a graph would be freed and one from inside be stale. Compiled code is specialised on that setting.
    """
    current = torch.cuda.current_stream()
    stream = side_stream(current.device_index, "recording")
    stream.wait_stream(current)
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        current.wait_stream(stream)


def capture(work: Callable[[], Result], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, Result]:
    """The graph of `work`, and its result, which each replay fills anew. Nothing runs yet."""
    if torch.cuda.mem_get_info()[0] < 2 * (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()):
        torch.cuda.empty_cache()  # a graph's memory is apart, and while recording the allocator can release none
    graph = torch.cuda.CUDAGraph()
    with recording_stream():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph, result


def renew_accumulators(weights: Iterable[Tensor]) -> None:
    """A loss that the caller still holds ties each weight's gradient to the default stream, where no graph can go.

    Autograd drops that tie when a weight changes its dtype.
    """
    for weight in weights:
        if type(weight) is nn.Parameter:
            data = weight.data
            weight.data = data.new_empty(0, dtype=torch.float64 if data.itemsize < 8 else torch.float32)
            weight.data = data


def fingerprint(model: nn.Module) -> tuple:
    """All that a CUDA graph of `model` takes for granted: code, modules, hooks, addresses and plain attributes."""
    facts: list[Any] = [any(GLOBAL_HOOKS)]
    for part in source.parts().values():
        facts += part.now()
    for module in model.modules():
        state = vars(module)
        facts += type(module), type(module).forward, *[len(state[name]) for name in HOOKS]
        facts += map(_fact, (*module._parameters.values(), *module._buffers.values()))
        facts += [_fact(state[name]) for name in sorted(state.keys() - _MODULE_STATE)]
    return tuple(facts)


def watched(work: Callable[[], object], models: Sequence[nn.Module]) -> str | None:
    """Run `work`, and say why it cannot be replayed: it waited for the GPU, or it changed a model's attributes."""
    before, mode = list(map(fingerprint, models)), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught, recording_stream():
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        return "the model's code waits for the GPU"
    return None if list(map(fingerprint, models)) == before else CHANGES_ITSELF


class Graphs:
    """The graphs of one piece of work on `models`, by the shapes of its batches. They share their memory."""

    def __init__(self, models: Sequence[nn.Module], limit: int, eager_runs: int = 0) -> None:
        self.models, self.limit, self.eager_runs = models, limit, eager_runs
        self.by_shapes: dict[tuple, tuple[torch.cuda.CUDAGraph, Batches, Any]] = {}
        self.state: tuple = ()
        self.fallback: str | None = None  # why the work runs without a graph
        self.is_watched = False

    def __len__(self) -> int:
        return len(self.by_shapes)

    def find(self, batches: Batches, settings: tuple = ()) -> bool:
        """Whether a graph serves these batches. `settings` are any other values that the work depends on."""
        state = (settings, *map(fingerprint, self.models))
        if state != self.state and self.fallback != CHANGES_ITSELF:
            self.state, self.by_shapes, self.is_watched = state, {}, False
            self.fallback = next(filter(None, map(first_hook, self.models)), None)  # a hook must run every time
        return _shapes(batches) in self.by_shapes

    def has_room(self) -> bool:
        return self.fallback is None and len(self) < self.limit

    def replay(self, batches: Batches) -> Any:
        """The work's result, which holds until any of these graphs is replayed again."""
        graph, inputs, result = self.by_shapes[_shapes(batches)]
        for fixed, batch in zip(inputs, batches):
            for name, tensor in batch.items():
                fixed[name].copy_(tensor)
        graph.replay()
        return result

    def record(self, work: Callable[[Batches], Result], batches: Batches, dry: Callable[[Batches], object]) -> Result:
        """Do the work, which compiles and plans, and then record it. `dry` runs the same model code to no effect."""
        with recording_stream():
            result = work(batches)
        if self.eager_runs:
            self.eager_runs -= 1
            return result
        if not self.is_watched:
            with torch.random.fork_rng([torch.cuda.current_device()]):
                self.is_watched, self.fallback = True, watched(lambda: dry(batches), self.models)
                if self.fallback:  # or else the first run of something, which a second does not repeat
                    self.fallback = watched(lambda: dry(batches), self.models)
            self.state = (self.state[0], *map(fingerprint, self.models))
        if self.fallback is None:
            inputs = [{name: tensor.clone() for name, tensor in batch.items()} for batch in batches]
            pool = next(iter(self.by_shapes.values()))[0].pool() if self.by_shapes else None
            try:
                graph, recorded = capture(lambda: work(inputs), pool)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # CUDA's state is then past repair
                raise RuntimeError(
                    "the model's code cannot run in a CUDA graph; train with --no-cuda-graphs"
                ) from error
            self.by_shapes[_shapes(batches)] = graph, inputs, recorded
        return result


class Branch:
    """Work on a second stream, from a `fork` until the `join`. Off, it runs in line.

    Inside a CUDA graph, two streams are two branches that run side by side, and cost nothing.
    """

    def __init__(self, name: str, on: bool) -> None:
        self.stream = side_stream(torch.cuda.current_device(), name) if on and torch.cuda.is_available() else None
        self.running: list[Callable] = []  # they hold their tensors, whose memory must not be reused before the join

    def fork(self, work: Callable[[], Result]) -> Result:
        if self.stream is None:
            return work()
        self.running.append(work)
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            return work()

    def join(self) -> None:
        if self.stream is not None and self.running:
            torch.cuda.current_stream().wait_stream(self.stream)
            self.running.clear()

    def guarding(self, weight: Tensor) -> Tensor:
        """`weight`, whose gradient may be made on this branch: autograd joins before it hands that on."""
        return _Join.apply(weight, self) if self.stream is not None and weight.requires_grad else weight


class _Join(torch.autograd.Function):
    """Autograd runs the latest of the ready nodes first, so this waits until all that came after it is done."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, branch: Branch) -> Tensor:
        ctx.branch = branch
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.branch.join()
        return gradient, None


def _fact(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, PaLMConfig):
        return value
    if isinstance(value, Tensor):
        hooks = has_gradient_hooks(value)
        return (value.data_ptr() if type(value) in (Tensor, nn.Parameter) else id(value)), value.requires_grad, hooks
    if isinstance(value, list | dict | set):
        return id(value), len(value)
    return id(value)


def _shapes(batches: Batches) -> tuple:
    return tuple((name, tensor.shape) for batch in batches for name, tensor in batch.items())

"""One optimizer update: forward and backward over the micro-batches, then the optimizer. On a GPU, one graph launch."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from palm_flash.checkpoint.swapped import described, quantized_layers
from palm_flash.distributed import world
from palm_flash.fast import graphs, kernels
from palm_flash.fast.train.update import updating
from palm_flash.palm import PaLM
from palm_flash.training import precision
from palm_flash.training.config import TrainConfig
from palm_flash.training.optimizer import Optimizer
from palm_flash.training.parallel import can_capture, is_sharded, parallelize
from palm_flash.training.task import Batch, Loss, Task
from palm_flash.waiting import waiting_for

MAX_GRAPHS = 96  # further shapes run without one


class Stepper:
    def __init__(self, task: Task, config: TrainConfig) -> None:
        self.task = task
        self.device = next(task.model.parameters()).device if task.deferred_init is None else task.deferred_init.device
        world.join(config, self.device)
        if (config.fp8 or is_sharded(config)) and (frozen := next(quantized_layers(task.model), None)):
            way, fix = ("fp8 training", "leave out --fp8") if config.fp8 else ("FSDP2", "use --parallel ddp")
            raise ValueError(f"{described(*frozen)}, and {way} takes no quantized layer; {fix}")
        self.dtype = precision.pick_dtype(config.precision, self.device)
        can_compile = config.compile != "off" and kernels.unavailable(self.device) is None
        for weight in task.model.parameters():
            if weight.requires_grad:
                weight.data, weight.grad = weight.data.float(), None  # 16 bits would round small updates away
        if config.fp8:
            precision.convert_to_fp8(task.model, self.device)
        self.compiles = "all" if config.compile == "blocks" else "own" if can_compile and task.fixed_shapes else "none"
        self.palms = [module for module in task.model.modules() if isinstance(module, PaLM)]
        for palm in self.palms:
            palm.activation_checkpointing |= config.activation_checkpointing
            palm.fixed_shapes = task.fixed_shapes
        self.uses_graphs = config.cuda_graphs and self.device.type == "cuda" and can_capture(task, config)
        with graphs.recording_stream() if self.uses_graphs else nullcontext():  # DDP keeps to the stream it began on
            self.parallel = parallelize(task, config, self.device, self.dtype)
        self.optimizer = Optimizer(task.model, config, self.dtype, can_compile, self.uses_graphs)
        self.models = list(dict.fromkeys(model for model in (task.model, task.reference) if model is not None))
        self.graphs = graphs.Graphs(self.models, MAX_GRAPHS, self.parallel.eager_updates)
        self.sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.device))
        self.setup_seconds = 0.0  # spent in steps that compiled or captured, which training time leaves out

    def describe(self) -> str:
        """How an update is launched, and why."""
        if not self.uses_graphs:
            return "eager"
        return f"eager ({self.graphs.fallback})" if self.graphs.fallback else "CUDA graph"

    def autocast(self) -> torch.autocast:
        return precision.autocast(self.device, self.dtype)

    def whole_step(self) -> AbstractContextManager:
        """Around a step and the making of its batches. On a GPU all of the first is setup, since rollouts compile."""
        if self.device.type == "cuda" and not self.setup_seconds:
            return self._as_setup("the first step, which compiles kernels")
        return nullcontext() if self.sums else waiting_for("the first step")

    def __call__(self, batches: list[Batch]) -> None:
        self.optimizer.refresh_casts()
        if self.uses_graphs and self.graphs.find(batches, self._settings()):
            self.graphs.replay(batches)
        elif self.uses_graphs and self.graphs.has_room():
            if not world.joined():  # DDP's hooks hang on the accumulators
                graphs.renew_accumulators(self.optimizer.weights.values())
            with self._as_setup("the capture of a CUDA graph"):
                self.graphs.record(self._update, batches, self._forward)
        else:
            self._update(batches)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a run. Afterwards the caller has their random state back, and can shut NCCL down."""
        devices, kind = ([], "cuda") if self.device.type == "cpu" else ([self.device], self.device.type)
        try:
            with torch.random.fork_rng(devices, device_type=kind):
                yield
        finally:
            if world.joined():  # NCCL would wait for a graph that holds its collectives. One process keeps its graphs
                self.graphs.by_shapes.clear()

    def take_means(self) -> dict[str, float]:
        """The loss and metrics since the last call. This waits for the GPU."""
        sums = dict(zip(self.sums, world.total(torch.stack(list(self.sums.values()))).tolist()))
        for tensor in self.sums.values():
            tensor.zero_()
        terms, updates, skipped, norm = (sums.pop(name) for name in ("terms", "updates", "skipped", "grad_norm"))
        means = {name: value / max(terms, 1) for name, value in sums.items()}
        means["grad_norm"] = norm / max(updates - skipped, 1)
        return means | ({"skipped_updates": skipped / world.size()} if skipped else {})

    def _update(self, batches: list[Batch]) -> None:
        terms = torch.zeros((), device=self.device)
        with updating(self.models, self.compiles, self.optimizer.casts, self.uses_graphs):
            for number, batch in enumerate(batches, start=1):
                with self.autocast():
                    loss = self.parallel.train(partial(self._loss, batch), last=number == len(batches))
                if loss.total.requires_grad:
                    (loss.total * self.optimizer.loss_scale).backward()
                terms += loss.terms
                self._add({"loss": loss.total, "terms": loss.terms, **(loss.metrics or {})})
        norm = self.optimizer.step(world.total(terms))
        self._add({"grad_norm": norm.nan_to_num(0, 0), "skipped": ~norm.isfinite(), "updates": torch.ones_like(norm)})

    def _loss(self, batch: Batch) -> Loss:
        """The task's loss, with the model's auxiliary loss from the same pass.

        That is a mean, so it counts once for each term here, and the one division by all terms makes it a mean again.
        """
        loss = self.task.loss(batch)
        for palm in self.palms:
            if (auxiliary := palm.auxiliary_loss()) is not None:
                summed = auxiliary.float().reshape(()) * loss.terms
                loss = Loss(loss.total + summed, loss.terms, {**(loss.metrics or {}), "auxiliary_loss": summed})
        return loss

    def _forward(self, batches: list[Batch]) -> None:
        """A pass that changes nothing, in which to watch what the model's code does."""
        with torch.no_grad(), self.autocast():
            self.parallel.infer(partial(self._loss, batches[0]))

    def _settings(self) -> tuple:
        """The task's plain settings, such as a temperature, which a graph holds as constants."""
        values = vars(self.task.config).values() if hasattr(self.task, "config") else ()
        return tuple(value for value in values if isinstance(value, int | float))

    def _add(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.sums[name].add_(value.detach())

    @contextmanager
    def _as_setup(self, what: str) -> Iterator[None]:
        torch.cuda.synchronize()
        origin = time.perf_counter() - self.setup_seconds  # so that setup inside this counts once
        with waiting_for(what):
            yield
            torch.cuda.synchronize()
        self.setup_seconds = time.perf_counter() - origin


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Dropout and sampling follow from the seed and the step, so a resume has no random state to restore.

    It seeds the CPU and `device` alone: `torch.manual_seed` would take every GPU's state from the caller.
    """
    seed = int(np.random.SeedSequence([seed, step, world.rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)

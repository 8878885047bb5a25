"""Data parallelism: each process takes a share of the batch, and PyTorch's DDP or FSDP2 combines their gradients.

DDP keeps a whole model in every process. FSDP2 (Zhao et al. 2023) keeps a slice of each weight, gathers a block just
before it runs, and drops it afterwards. Both hook into a module's `forward`, which tasks do not call, so their
passes run inside the `forward` of one module round the model. Both leave the mean gradient, which the optimizer
turns back into the sum.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from packaging.version import Version
from torch import nn

from palm_flash.checkpoint.swapped import quantized_layers
from palm_flash.distributed import world
from palm_flash.palm import PaLM
from palm_flash.training.config import TrainConfig
from palm_flash.training.task import Task

Result = TypeVar("Result")
FSDP_ON_CPU = hasattr(torch.cpu.Stream, "record_event")  # FSDP2 calls it; PyTorch 2.6 lacks it
CAPTURES_COLLECTIVES = (2, 11)  # the PyTorch that this has been run on, or later


class SingleProcess:
    """One process has nothing to exchange."""

    eager_updates = 0  # that must come before one can be recorded as a CUDA graph

    def train(self, work: Callable[[], Result], last: bool) -> Result:
        """Run the forward pass of a micro-batch, which may be the `last` of its update."""
        return work()

    def infer(self, work: Callable[[], Result]) -> Result:
        """Run passes without gradients. All processes must make the same ones."""
        return work()


class Replicated(SingleProcess):
    eager_updates = 11  # DDP reorders its buckets after the first, and times the first ten

    def __init__(self, task: Task) -> None:
        root, ddp = _Root([task.model]), nn.parallel.DistributedDataParallel
        # Every process has read the same frozen weights, and quantized ones cannot be broadcast.
        frozen = [f"{name}.{part}" for name, _ in quantized_layers(root) for part in ("weight", "scale")]
        ddp._set_params_and_buffers_to_ignore_for_model(root, frozen)
        self.root = ddp(root, gradient_as_bucket_view=True)
        self.root._set_ddp_runtime_logging_sample_rate(2**30)

    def train(self, work: Callable[[], Result], last: bool) -> Result:
        with nullcontext() if last else self.root.no_sync():  # the forward pass decides for its backward pass
            return self.root(work)


class Sharded(SingleProcess):
    """Gradients are exchanged after every micro-batch: to wait for the last, each process would hold them whole."""

    eager_updates = 1  # FSDP2 learns the order of the blocks in its first

    def __init__(self, task: Task, device: torch.device, dtype: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if device.type == "cpu" and not FSDP_ON_CPU:
            raise ValueError(f"PyTorch {torch.__version__} cannot run fsdp on a CPU; use --parallel ddp, or upgrade")
        # The fused block does return a view, and nothing writes to it.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .*Block.* returned a view")
        self.root: Any = _Root([task.model, task.reference]).float()  # a unit's weights share one dtype
        unsharded = list(task.model.parameters())
        mesh = init_device_mesh(device.type, (world.size(),))
        # Blocks travel in the dtype that they compute in. Their inputs stay as they are: the rotary table is fp32.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for palm in [module for module in self.root.modules() if isinstance(module, PaLM)]:
            for block in palm.layers:
                fully_shard(block, mesh=mesh, mp_policy=policy)
        # The rest is whole, and in fp32, throughout a pass: the tied embedding, any LoRA, a reward or value head.
        fully_shard(self.root, mesh=mesh, reshard_after_forward=False)
        if task.deferred_init is not None:
            self.root.to_empty(device=device)
            task.deferred_init.replay(dict(zip(unsharded, task.model.parameters(), strict=True)))

    def train(self, work: Callable[[], Result], last: bool) -> Result:
        return self.root(work)

    def infer(self, work: Callable[[], Result]) -> Result:
        result = self.root(work)
        self.root.reshard()  # as a backward pass would: a graphed update changes the slices without telling FSDP2
        return result


def is_sharded(config: TrainConfig) -> bool:
    """Without torchrun there is nobody to share with, so a sharded run can be resumed by one plain process."""
    return config.parallel == "fsdp" and world.joined()


def can_capture(task: Task, config: TrainConfig) -> bool:
    """Whether an update can be a CUDA graph. With other processes it holds their collectives, so all need one shape."""
    if "optimizer" in config.own_functions():  # its Python must run at every step
        return False
    if not world.joined():
        return task.fixed_shapes or task.rounded_shapes
    over_nccl = "nccl" in torch.distributed.get_backend() and getattr(task, "context", None) is None
    return task.fixed_shapes and over_nccl and Version(torch.__version__).release >= CAPTURES_COLLECTIVES


def parallelize(task: Task, config: TrainConfig, device: torch.device, dtype: torch.dtype) -> SingleProcess:
    if is_sharded(config):
        return Sharded(task, device, dtype)
    return Replicated(task) if world.joined() else SingleProcess()


class _Root(nn.Module):
    def __init__(self, models: list[Any]) -> None:
        super().__init__()
        self.models = nn.ModuleList(dict.fromkeys(model for model in models if model is not None))

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()

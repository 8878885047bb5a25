"""What every kind of training can set."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

from palm_flash.checkpoint.folder import FORMAT_VERSION
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.runs.folder import stored_progress
from palm_flash.runs.ownership import has_checkpoint
from palm_flash.training import user_code

BUILT_IN = {"optimizer": ("muon", "adamw"), "lr_schedule": ("linear", "cosine")}  # or else a function of the user's
LENGTHS = ("steps", "seconds", "tokens", "epochs")


@dataclass(frozen=True)
class TrainConfig:
    out: str | None = None
    """The run folder. Unset, a command takes the next free one in runs/. A new run never overwrites an old one."""
    steps: int | None = None
    """Length of the run in steps. Set the length in one unit only: another unit replaces this default."""
    seconds: float | None = None
    """Length of the run in training seconds, which leave out compilation, evaluation and saving."""
    resume: bool = False
    """Continue from the checkpoint in --out (else the latest run), with its settings. With none yet, start the run."""
    stop_after: int | None = None
    """Save a checkpoint and stop at this step, to --resume later. The learning rate schedule does not change."""
    seed: int = 0
    """Seed for the initial weights, the order of the data and dropout."""

    batch_size: int = 16
    """Sequences in one optimizer update, counted over all micro-batches and processes."""
    accumulate: int = 1
    """Gradient accumulation: each process splits its batch into this many parts. Less memory, the same update."""
    optimizer: str = "adamw"
    """adamw; muon, which is Muon on the blocks' matrices and AdamW on the rest; or MODULE:FUNCTION, a function of
    yours that takes (model, lr) and returns a torch.optim.Optimizer."""
    lr: float = 3e-4
    """Peak learning rate of AdamW. With --optimizer muon, the blocks' weight matrices use --muon-lr instead."""
    muon_lr: float = 0.02
    """Peak learning rate of the blocks' weight matrices, with --optimizer muon."""
    weight_decay: float | None = None
    """Weight decay on the blocks' matrices. Unset, pretraining uses more the more epochs it runs; tuning uses 0."""
    warmup_steps: int = 20
    """The learning rate rises linearly over these first steps."""
    decay_share: float = 0.65
    """The learning rate falls to zero over this last fraction of the run. 0 turns the decay off."""
    clip: float = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto uses a GPU if there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, scaled fp16 on an older one, and fp32 elsewhere. Weights stay in fp32."""
    fp8: bool = False
    """Run the blocks' matrix products in fp8, through torchao."""
    compile: Literal["auto", "blocks", "off"] = "auto"
    """Where torch.compile is used. On a GPU, auto compiles the code that the Triton kernels do not cover. blocks
    compiles the transformer blocks instead of using those kernels. off also leaves the optimizer to PyTorch."""
    cuda_graphs: bool = True
    """Capture a whole update as one CUDA graph and replay it, where its shapes are fixed."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: far less memory, a third more work."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    """Under torchrun, ddp keeps the whole model in each process, and fsdp shards the model and the optimizer."""
    timeout: float = 1800.0
    """Seconds that a process waits for the others before it fails. Saving a checkpoint must take less than this."""

    log_every: int = 20
    """Log a line to metrics.jsonl every this many steps."""
    eval_every: int = 0
    """Evaluate every this many steps. 0 evaluates five times in the run, unless that would outlast the training."""
    save_every: int = 0
    """Save a checkpoint every this many steps. 0 saves one every five minutes."""
    tensorboard: bool = False
    """Also write the metrics as TensorBoard events, in the run folder."""

    tokens: int | None = None
    """Length of the run in tokens, rounded up to whole steps. When fine-tuning it is estimated from the average batch,
    and PPO and GRPO assume that every response reaches --max-new-tokens."""
    epochs: float | None = None
    """Length of the run in passes over the training data."""
    dry_run: bool = False
    """Print the plan of the run and stop. It builds no weights and writes no run folder."""
    keep: int = 0
    """Keep the models of this many earlier checkpoints beside the latest, as step-N in the run folder."""
    wandb: bool = False
    """Also log to Weights & Biases. WANDB_PROJECT, WANDB_MODE and its other variables apply."""
    muon_equalize: bool = False
    """Rescale Muon's update so that every neuron's weights move by the same distance."""
    embedding_decay: float = 0.0
    """Weight decay on the embeddings."""
    lr_schedule: str = "linear"
    """linear or cosine, the shape of the learning rate's fall; or MODULE:FUNCTION, a function of yours that takes the
    progress from 0 to 1 and returns the factor on the learning rate, in place of warm-up and decay."""

    def __post_init__(self) -> None:
        check_range(self, "steps stop_after accumulate log_every", 1, 2**63, whole=True)
        check_range(self, "warmup_steps eval_every save_every", 0, 2**63, whole=True)
        if isinstance(self.batch_size, int) and self.batch_size > MAX_SIZE:
            raise ValueError(f"batch_size counts sequences, and is at most {MAX_SIZE:,}; lower --batch-size")
        check_range(self, "batch_size", 1, whole=True)
        if isinstance(self.out, os.PathLike):  # the settings are stored as JSON
            object.__setattr__(self, "out", os.fspath(self.out))
        if isinstance(self.out, str) and not self.out.strip():
            raise ValueError("out is empty (is a shell variable unset?); give --out a folder, or leave it out")
        check_range(self, "seed", 0, 2**32, whole=True)
        check_range(self, "lr muon_lr weight_decay embedding_decay clip", 0)
        check_range(self, "seconds", 0.001)
        check_range(self, "timeout", 1, 10**6)
        check_range(self, "tokens", 1, 2**63, whole=True)
        check_range(self, "epochs", 1e-9, 10**12)
        check_range(self, "keep", 0, whole=True)
        if sum(getattr(self, name) is not None for name in LENGTHS) != 1:
            raise ValueError("give the length of the run as either steps or seconds, or tokens or epochs: only one")
        if not 0 <= self.decay_share <= 1:
            raise ValueError(f"decay_share must be from 0 to 1, not {self.decay_share!r}")
        if self.accumulate > self.batch_size:
            raise ValueError(f"accumulate={self.accumulate} cannot split batch_size={self.batch_size}; lower it")
        for name, kind in TrainConfig.__annotations__.items():
            if get_origin(kind) is Literal and getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}")
        for name, choices in BUILT_IN.items():
            if (value := getattr(self, name)) not in choices and not user_code.NAME.fullmatch(str(value)):
                raise ValueError(f"{name} must be {', '.join(choices)} or MODULE:FUNCTION, not {value!r}")

    @property
    def resumed(self) -> Path | None:
        """The folder of the checkpoint that this run goes on from, or None if it starts from its first step."""
        return Path(self.out) if self.resume and self.out and has_checkpoint(self.out) else None

    def own_functions(self) -> dict[str, Callable]:
        """The user's optimizer and schedule, by the name of their setting."""
        names = (name for name, choices in BUILT_IN.items() if getattr(self, name) not in choices)
        return {name: user_code.find(getattr(self, name), f"--{name.replace('_', '-')}", "function") for name in names}

    def schedule(self, step: int, progress: float) -> float:
        """The share of the peak learning rate, `step` steps and `progress` of the way into the run."""
        if self.lr_schedule not in BUILT_IN["lr_schedule"]:
            share = self.own_functions()["lr_schedule"](progress)
            if not (hasattr(share, "__float__") and 0 <= share < math.inf):
                raise ValueError(f"--lr-schedule {self.lr_schedule} must give a number of at least 0, not {share!r}")
            return float(share)
        warmup = (step + 1) / max(self.warmup_steps, 1)
        decay = min(max((1 - progress) / self.decay_share, 0.0), 1.0) if self.decay_share else 1.0
        if self.lr_schedule == "cosine":
            decay = (1 - math.cos(math.pi * decay)) / 2
        return min(warmup, decay)


def began_as(config: TrainConfig) -> int:
    """The format version that this run began with. A run of version 1 keeps that version's reading of its data."""
    return stored_progress(config.resumed)["format_version"] if config.resumed else FORMAT_VERSION

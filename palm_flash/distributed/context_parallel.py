"""Context parallelism: a ring of processes shares each sequence, and only attention crosses between them.

Each process sums the loss over its own tokens. Gradients are summed over all processes anyway, so DDP and FSDP2
need not know which of them form a ring.
"""

from datetime import timedelta

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from palm_flash import fast
from palm_flash.attention.layouts import length_multiple, shard_sequence
from palm_flash.distributed import world
from palm_flash.palm import PaLM


class ContextParallel:
    def __init__(self, ranks: int, timeout: float) -> None:
        """Rings of `ranks` processes in succession, which keeps each on one machine where it can be."""
        if world.size() % ranks:
            raise ValueError(
                f"context_parallel={ranks} must divide the number of processes, {world.size()}; "
                f"start with torchrun --nproc-per-node {ranks}, or lower --context-parallel"
            )
        self.ranks = ranks
        self.group = dist.new_subgroups(ranks, timeout=timedelta(seconds=timeout))[0]

    def hidden_states(self, palm: PaLM, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """This process's part of the hidden states and targets of whole rows (B, T). Padding has the target -1."""
        padding = 0, -tokens.shape[1] % length_multiple("zigzag", self.ranks)  # on the right, where nothing reads it
        tokens = shard_sequence(F.pad(tokens, padding), 1, group=self.group)
        targets = shard_sequence(F.pad(targets, padding, value=-1), 1, group=self.group)
        return palm.outputs().hidden_states(tokens, ring=self.group), targets

    def summed_loss(self, palm: PaLM, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """This process's part of `palm.summed_loss(tokens)`."""
        targets = tokens[:, 1:].where(tokens[:, 1:] != palm.config.cross_entropy_ignore_index, -1)
        hidden, targets = self.hidden_states(palm, tokens[:, :-1], targets)
        return fast.cross_entropy(palm, hidden, targets), (targets >= 0).sum()

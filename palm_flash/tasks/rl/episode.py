"""Passes without gradients over an episode's rollouts: before its updates, after them, and in an evaluation."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from palm_flash.distributed import world
from palm_flash.fast.graphs import Graphs
from palm_flash.fast.outputs import Outputs
from palm_flash.fast.train.update import updating
from palm_flash.palm import PaLM
from palm_flash.runtime.dtypes import widen
from palm_flash.runtime.memory import chunks
from palm_flash.tasks.objectives import kl_divergence
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.shared.policy import actions, response_logprobs
from palm_flash.training.task import Batch

MAX_GRAPHS = 48  # further shapes run without one


class Replayed:
    """A function of a batch that runs the models without gradients. On a GPU, each shape becomes a CUDA graph."""

    def __init__(self, work: Callable[[Batch], Batch], *models: PaLM) -> None:
        self.work, self.graphs = work, Graphs(list(dict.fromkeys(models)), MAX_GRAPHS)

    def __call__(self, batch: Batch, config: RolloutConfig) -> Batch:
        if not (batch["tokens"].is_cuda and config.train.cuda_graphs and not world.joined()):
            return self.work(batch)
        settings = config.temperature, config.max_new_tokens, torch.is_autocast_enabled("cuda")
        with updating(self.graphs.models, "none", {}, is_graphed=True):  # the updates' kernels, which round alike
            if self.graphs.find([batch], settings):
                return {name: tensor.clone() for name, tensor in self.graphs.replay([batch]).items()}
            return self.graphs.record(self._first, [batch], self._first) if self.graphs.has_room() else self.work(batch)

    def _first(self, batches: list[Batch]) -> Batch:
        return self.work(batches[0])


def compare(policy: PaLM, reference: PaLM, batch: Batch, config: RolloutConfig, exact: bool) -> tuple[Batch, Tensor]:
    """Each token's log-probability under both models and each row's KL; and the policy's hidden states.

    The `exact` KL sums over the whole vocabulary. The other takes the sampled tokens alone, and is free but noisy.
    """
    logprobs, _, hidden = response_logprobs(policy, batch, config.temperature)
    before, _, hidden_before = response_logprobs(reference, batch, config.temperature, disable_lora=True)
    kl = logprobs - before
    if exact:
        taken = actions(batch)
        # Each row's actions come first. Their number is bounded without asking the GPU, so that a graph can hold this.
        places = taken.int().argsort(dim=1, descending=True, stable=True)[:, : config.max_new_tokens]
        ours = _logits_at(policy, batch, hidden, places, disable_lora=False)
        theirs = _logits_at(reference, batch, hidden_before, places, disable_lora=True)
        kl = torch.cat([kl_divergence(p / config.temperature, q / config.temperature) for p, q in zip(ours, theirs)])
        kl = kl.view_as(places).where(taken.gather(1, places), 0)
    return {"logprobs": logprobs, "reference": before, "kl": kl.sum(dim=1)}, hidden


def _logits_at(palm: PaLM, batch: Batch, hidden: Tensor, places: Tensor, disable_lora: bool) -> Iterator[Tensor]:
    """The logits at `places` (B, N), a chunk of them at a time."""
    outputs = palm.outputs()
    states = hidden if type(outputs) is Outputs else outputs.states(batch["tokens"], disable_lora=disable_lora)
    states = states.take_along_dim(places[..., None], dim=1).flatten(0, 1)
    for rows in chunks(states, 4 * palm.config.num_tokens):
        yield widen(outputs.logits(states[None, rows])[0])

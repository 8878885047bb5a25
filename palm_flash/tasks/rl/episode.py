"""Passes without gradients over an episode's rollouts: before its updates, after them, and in an evaluation."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from palm_flash.distributed import world
from palm_flash.fast import chooser
from palm_flash.fast.graphs import Graphs
from palm_flash.fast.train.update import updating
from palm_flash.palm import PaLM
from palm_flash.runtime.dtypes import widen
from palm_flash.runtime.memory import chunks
from palm_flash.tasks.objectives import kl_divergence
from palm_flash.tasks.rl.config import RolloutConfig
from palm_flash.tasks.shared.policy import actions, logprobs_from, response_states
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
    ours, hidden = response_states(policy, batch)
    theirs, _ = response_states(reference, batch, disable_lora=True)
    logprobs = logprobs_from(ours, policy, batch, config.temperature)[0]
    before = logprobs_from(theirs, reference, batch, config.temperature)[0]
    kl = logprobs - before
    if exact:
        taken = actions(batch)
        # Each row's actions come first. Their number is bounded without asking the GPU, so that a graph can hold this.
        places = taken.int().argsort(dim=1, descending=True, stable=True)[:, : config.max_new_tokens]
        pairs = zip(_logits_at(policy, ours, places), _logits_at(reference, theirs, places))
        kl = torch.cat([_divergence(policy, p, q, config.temperature) for p, q in pairs])
        kl = kl.view_as(places).where(taken.gather(1, places), 0)
    return {"logprobs": logprobs, "reference": before, "kl": kl.sum(dim=1)}, hidden


def _divergence(policy: PaLM, logits: Tensor, reference_logits: Tensor, temperature: float) -> Tensor:
    if chooser.divergence_fallback(policy, logits) is None:
        from palm_flash.fast.train.kernels import divergence

        return divergence.kl_divergence(logits, reference_logits, temperature)
    return kl_divergence(widen(logits) / temperature, widen(reference_logits) / temperature)


def _logits_at(palm: PaLM, states: Tensor, places: Tensor) -> Iterator[Tensor]:
    """The logits at `places` (B, N), a chunk of them at a time."""
    states = states.take_along_dim(places[..., None], dim=1).flatten(0, 1)
    copies = 1 if states.is_cpu else 4  # a CPU has room for them, and each further chunk reads the output matrix again
    for rows in chunks(states, copies * palm.config.num_tokens):
        yield palm.outputs().logits(states[rows][None])[0]  # with the strides of [None, rows], matmul copies it

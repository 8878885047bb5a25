"""Batches of sequences from one long text: shuffled for training, and in order to measure bits per byte."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from palm_flash.data.corpus import Split
from palm_flash.data.order import Mix
from palm_flash.distributed import world
from palm_flash.distributed.context_parallel import ContextParallel
from palm_flash.palm import PaLM

ON_DEVICE_BYTES = 2**28  # a larger text stays memory-mapped, and each batch is copied over
MAX_SHUFFLED = 2**20  # more sequences are shuffled in groups, so that the order takes little memory


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class SequenceSampler:
    """Endless sequences of `length + 1` tokens. Each pass cuts the text anew, and takes each sequence once."""

    def __init__(self, tokens: np.ndarray, length: int, seed: int, device: torch.device) -> None:
        self.tokens, self.length, self.seed, self.device = tokens, length, seed, device
        count = max((len(tokens) - 1) // length - 1, 1)
        self.group = -(-count // MAX_SHUFFLED)
        self.per_pass = count - count % self.group
        self.on_device = None
        if device.type == "cuda" and tokens.nbytes <= ON_DEVICE_BYTES:
            self.on_device = torch.tensor(
                tokens if tokens.dtype == np.uint8 else tokens.astype(np.int32), device=device
            )
        self._order: tuple[int, int, np.ndarray] = (-1, 0, np.empty(0))

    def take(self, indices: Sequence[int]) -> Tensor:
        starts = np.array([self._start(index) for index in indices], np.int64)
        if self.on_device is not None:
            return self.on_device.unfold(0, self.length + 1, 1)[to_device(starts, self.device)].long()
        return to_device(self.tokens[starts[:, None] + np.arange(self.length + 1)].astype(np.int64), self.device)

    def _start(self, index: int) -> int:
        number, place = divmod(index, self.per_pass)
        if self._order[0] != number:
            random = np.random.default_rng([self.seed, number])
            offset = int(random.integers(len(self.tokens) - self.per_pass * self.length))
            self._order = number, offset, random.permutation(self.per_pass // self.group)
        _, offset, order = self._order
        sweep, place = divmod(place, len(order))  # each sweep takes another sequence of every group
        return offset + (int(order[place]) * self.group + (sweep + place) % self.group) * self.length


class MixedSampler:
    """`SequenceSampler` for several texts, each of which gives its share of the rows and makes passes of its own."""

    def __init__(self, texts: Sequence[np.ndarray], length: int, mix: Mix, device: torch.device) -> None:
        self.mix = mix
        self.samplers = [SequenceSampler(text, length, mix.seed + i, device) for i, text in enumerate(texts)]

    def take(self, indices: Sequence[int]) -> Tensor:
        """The rows, grouped by their source."""
        rows: list[list[int]] = [[] for _ in self.samplers]
        for source, row in map(self.mix.place, indices):
            rows[source].append(row)
        return torch.cat([sampler.take(own) for sampler, own in zip(self.samplers, rows) if own or not indices])


@torch.no_grad()
def bits_per_byte(
    palm: PaLM,
    split: Split,
    length: int,
    batch_size: int,
    first_token: int,
    context: ContextParallel | None = None,
    stride: int | None = None,
) -> float:
    """The cost of every token of `split`, each scored once. The first is predicted from `first_token`.

    A window of `length` tokens starts every `stride`, and scores those that the window before it did not reach.
    A model that expects a BOS token is given one before each document, the first too, and is not scored on it.
    """
    bos = list(palm.tokenizer.start if palm.tokenizer else ())
    device, stride = palm.token_emb.weight.device, stride or length
    overlap, step = length - stride, stride * batch_size
    assert not (overlap and context), "context parallelism splits whole windows"
    ranks, outputs, totals = context.ranks if context else 1, palm.outputs(), []

    def cost(states: Tensor, targets: Tensor) -> Tensor:
        return -outputs.logprobs(states.contiguous(), targets.contiguous())[0].sum()

    # Every process runs as many batches, of one shape. Past the end of the text they hold padding.
    bases = range(0, max(len(split.tokens) - overlap, 1), step * (world.size() // ranks))
    quiet = world.rank() > 0 or None  # None: shown on a terminal only
    for base in tqdm(bases, "scoring", unit="batch", delay=2, leave=False, disable=quiet):
        start = base + step * (world.rank() // ranks)
        text = split.tokens[max(start - 1, 0) : start + step + overlap]
        padded = np.full(step + overlap + 1, -1, np.int64)
        padded[0] = bos[-1] if bos else first_token
        padded[int(start == 0) :][: len(text)] = text
        is_given = np.isin(padded[1:], bos) & np.isin(padded[:-1], [first_token, *bos])  # BOS may also be the end token
        pair = padded[:-1].clip(min=0), np.where(is_given, -1, padded[1:])
        inputs, targets = (to_device(ids, device).unfold(0, length, stride).contiguous() for ids in pair)
        if context:
            states, targets = context.hidden_states(palm, inputs, targets)
        else:
            states = outputs.states(inputs)
        totals.append(cost(states[:, overlap:], targets[:, overlap:]))
        if overlap and start == 0:  # no window comes before the first
            totals[0] += cost(states[:1, :overlap], targets[:1, :overlap])
    nats = world.total(torch.stack(totals)).cpu().double().sum()
    return nats.item() / math.log(2) / split.num_bytes

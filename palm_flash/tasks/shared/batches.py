"""Rows of token ids as padded batches. On a GPU their sizes are rounded, so that few CUDA graphs serve them all."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from palm_flash.data.examples import Row
from palm_flash.tasks.pretrain.batches import to_device
from palm_flash.training.task import Batch

ROUND_TO = 16  # padded lengths, so that kernels and the allocator meet few shapes
PACK_TO = 256  # packed lengths. A GPU gains too little from finer steps to pay for their graphs
MIN_SHARED = 0.05  # of a batch's tokens


def pad(
    rows: Sequence[Row],
    device: torch.device,
    multiple: int = ROUND_TO,
    learned: Sequence[Sequence[bool]] | None = None,
    pieces: int = 0,
) -> Batch:
    """`tokens`, `mask` and `prompt_mask`, padded on the right. An empty row is all padding.

    `learned` may mark each token of each response; those that are False join `prompt_mask`.
    Given the `pieces` that its rows will be split into, a batch on a GPU also says how to pack one: see `_packing`.
    """
    ends = np.array([(len(prompt), len(prompt) + len(response)) for prompt, response in rows])
    width = int(-(-max(ends.max(), 1) // multiple) * multiple)
    rounds = device.type == "cuda" and pieces > 0
    width = _rounded(width, 2) if rounds else width
    tokens = np.zeros((len(rows), width), np.int64)
    for row, (prompt, response) in zip(tokens, rows):
        row[: len(prompt) + len(response)] = prompt + response
    prompt_mask, mask = (np.arange(width) < end[:, None] for end in ends.T)
    for row, (start, stop), marks in zip(prompt_mask, ends, learned or ()):
        row[start:stop] = np.logical_not(marks)
    arrays = {"tokens": tokens, "mask": mask, "prompt_mask": prompt_mask}
    if rounds:
        arrays |= _packing(rows, mask, mask & ~prompt_mask, pieces)
    return {name: to_device(a, device) if a.size else torch.empty(a.shape, device=device) for name, a in arrays.items()}


def _packing(rows: Sequence[Row], mask: np.ndarray, learned: np.ndarray, pieces: int) -> dict[str, np.ndarray]:
    """`packed` and `learned` are empty, and their lengths give room for the real tokens and for the learned ones.

    `shared`, where it saves work, has the length of each prompt that repeats the one before it in its piece.
    """
    repeats = [i >= pieces and rows[i - pieces][0] == prompt for i, (prompt, _) in enumerate(rows)]
    shared = np.array([len(prompt) * again for (prompt, _), again in zip(rows, repeats)], np.int64)
    shares = shared.sum() > MIN_SHARED * mask.sum()
    counts = mask.sum(axis=1) - shares * shared, learned.sum(axis=1)
    real, targets = (max(int(count[i::pieces].sum()) for i in range(pieces)) for count in counts)
    size = _rounded(max(real, 512), 8)
    most = _rounded(max(int(counts[1].max()) * len(rows) // pieces, 512), 1)  # all are this long in a rollout
    room = min(max(-(-targets * 4 // size), 1) * size // 4, most)
    sizes = {name: np.empty((-(-n // PACK_TO) * PACK_TO, 0)) for name, n in (("packed", size), ("learned", room))}
    return sizes | ({"shared": shared} if shares else {})


def split_rows(batch: Batch, pieces: int) -> list[Batch]:
    """Rows go to the micro-batches in turn, which spreads a group over the updates."""
    return [{name: t[i::pieces].contiguous() if t.numel() else t for name, t in batch.items()} for i in range(pieces)]


def same_sizes(batches: list[Batch]) -> list[Batch]:
    """Give an update's micro-batches the largest of their rounded sizes, so that few graphs serve all updates."""
    if len(batches) == 1 or "packed" not in batches[0]:
        return batches
    width = max(batch["tokens"].shape[1] for batch in batches)
    sizes = {name: max((b[name] for b in batches), key=len) for name in batches[0].keys() & {"packed", "learned"}}
    shares = any("shared" in batch for batch in batches)

    def widened(batch: Batch) -> Batch:
        rows, length = batch["tokens"].shape
        wide = {name: F.pad(batch[name], (0, width - length)) for name in ("tokens", "mask", "prompt_mask")}
        return ({"shared": batch["tokens"].new_zeros(rows)} if shares else {}) | batch | wide | sizes

    return list(map(widened, batches))


def _rounded(size: int, steps: int) -> int:
    """Up to the next of `steps` evenly spaced sizes in each doubling."""
    step = max((1 << (size - 1).bit_length() - 1) // steps, 1) if size > 1 else 1
    return -(-size // step) * step

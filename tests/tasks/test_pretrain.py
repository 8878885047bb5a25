import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import ROOT, small_palm

from palm_flash.data.corpus import Split
from palm_flash.tasks.pretrain import pretraining_loop
from palm_flash.tasks.pretrain.batches import SequenceSampler, bits_per_byte
from palm_flash.tasks.pretrain.recipes import recipe


@pytest.mark.parametrize("size", [11, 20, 21, 1000])
@pytest.mark.parametrize("shuffled", [2**20, 14])
def test_each_pass_takes_windows_that_do_not_overlap(device, size, shuffled, monkeypatch):
    monkeypatch.setattr("palm_flash.tasks.pretrain.batches.MAX_SHUFFLED", shuffled)
    windows = SequenceSampler(np.arange(size, dtype=np.uint16), 10, 0, device)
    first, second = windows.take(range(2 * windows.per_pass)).chunk(2)
    for one_pass in (first, second):
        assert (one_pass.diff() == 1).all()
        assert len(one_pass[:, 1:].unique()) == 10 * windows.per_pass > size - 21
    assert size < 1000 or not torch.equal(first, second)


@pytest.mark.parametrize("size", [1, 24, 25, 61])
def test_bits_per_byte_counts_every_token_once(size):
    palm, tokens = small_palm(), torch.randint(50, (size,))
    inputs = torch.cat((torch.tensor([49]), tokens[:-1]))
    logits = torch.cat([palm(window[None])[0] for window in inputs.split(8)])
    nats = torch.nn.functional.cross_entropy(logits, tokens, reduction="sum").item()
    assert bits_per_byte(palm, Split(tokens.numpy(), 3 * size), 8, 3, 49) == pytest.approx(
        nats / math.log(2) / 3 / size, 1e-5
    )


def test_regularisation_follows_the_passes_over_the_corpus_unless_it_is_set():
    def resolved(steps, **changes):
        base = replace(recipe("tiny"), data=str(ROOT / "LICENSE"), **changes)
        settings = pretraining_loop(replace(base, train=replace(base.train, steps=steps, device="cpu"))).settings
        return settings["model"]["residual_dropout"], settings["train"]["weight_decay"]

    once, often = resolved(1), resolved(30)
    assert once[0] == 0 < often[0] and once[1] < often[1]
    assert resolved(30, dropout=0.0)[0] == 0


@pytest.mark.parametrize(("steps", "eval_every"), [(5, 5), (100, 0)])
def test_a_run_much_shorter_than_its_evaluations_evaluates_once(steps, eval_every):
    base = replace(recipe("tiny"), data=str(ROOT / "LICENSE"), seq_len=4)
    loop = pretraining_loop(replace(base, train=replace(base.train, steps=steps, batch_size=1, device="cpu")))
    assert loop.config.eval_every == eval_every

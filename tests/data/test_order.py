"""Several sources with weights."""

import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from palm_flash.data.corpus import load_corpora, load_corpus
from palm_flash.data.order import Mix, MixedBuckets
from palm_flash.data.records import read_sources
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.tasks.pretrain.batches import MixedSampler


def mix_of(*weights, seed=0):
    return Mix([f"s{i}" for i in range(len(weights))], weights, seed)


@pytest.mark.parametrize("seed", range(20))
def test_each_source_gives_its_share_of_any_stretch_and_its_rows_in_turn(seed):
    rng = random.Random(seed)
    mix = mix_of(*(rng.choice([1, 3, 0.1, 2.5, 1 / 3, 100]) for _ in range(rng.randrange(1, 5))), seed=seed)
    start = rng.choice([0, 10**12])
    places = [mix.place(row) for row in range(start, start + 100)]
    for source, (share, first) in enumerate(zip(mix.shares, mix.counts(start))):
        rows = [row for own, row in places if own == source]
        assert rows == list(range(first, first + len(rows))) and abs(len(rows) - 100 * share) <= source + 1


def test_only_the_ratio_of_the_weights_matters():
    assert mix_of(3, 1).counts(1001) == mix_of(0.3, 0.1).counts(1001)
    assert mix_of(3, 1).sha256("ab") == mix_of(0.75, 0.25).sha256("ab") != mix_of(1, 1).sha256("ab")
    assert mix_of(3, 1).plan([30, 5], 40) == [
        {"data": "s0", "share": 0.75, "passes": 1},
        {"data": "s1", "share": 0.25, "passes": 2},
    ]


@pytest.mark.parametrize("weights", [(1,), (1, 1, 1), (1, 0), (1, -1), (1, float("nan")), (1, float("inf")), (1, "2")])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(ValueError, match="--mix"):
        Mix(("a", "b"), weights)


def test_batches_of_records_keep_the_shares_cover_each_source_and_depend_on_the_step_alone():
    lengths = [np.random.default_rng(n).integers(1, 1000, n).tolist() for n in (384, 32)]
    buckets = MixedBuckets(lengths, 8, mix_of(3, 1))
    batches = [buckets[step] for step in range(64)]
    assert all(len(batch) == 8 and sum(index >= 384 for index in batch) == 2 for batch in batches)
    assert Counter(index for batch in batches for index in batch) == {i: 1 if i < 384 else 4 for i in range(416)}
    assert MixedBuckets(lengths, 8, mix_of(3, 1))[37] == batches[37] == buckets[37]
    assert MixedBuckets(lengths, 8, mix_of(3, 1, seed=1))[37] != batches[37]
    joined = np.concatenate(lengths)
    assert sum(8 * joined[batch].max() for batch in batches) < 1.3 * sum(joined[batch].sum() for batch in batches)


def test_a_batch_of_text_is_the_same_however_the_processes_share_it(device):
    texts = [np.arange(1000, dtype=np.uint16), np.arange(1000, 1100, dtype=np.uint16)]
    whole = MixedSampler(texts, 10, mix_of(3, 1), device).take(range(80, 88))
    shares = [MixedSampler(texts, 10, mix_of(3, 1), device).take(range(80 + i, 88, 8)) for i in range(8)]
    assert sorted(whole.tolist()) == sorted(torch.cat(shares).tolist())
    assert (whole.diff() == 1).all() and (whole[:, 0] >= 1000).sum() == 2


def test_joined_corpora_say_what_validation_misses_and_mixed_ones_miss_nothing(capsys):
    for name, text in {"a.txt": "a" * 925, "b.txt": "b" * 75, "c.txt": "c" * 1000}.items():
        Path(name).write_text(text)
    for _ in range(2):  # the second time from the cache
        assert load_corpus(("a.txt", "c.txt"), ByteTokenizer()).unvalidated == ("a.txt",)
        assert "validation split holds nothing of a.txt" in capsys.readouterr().err
    assert load_corpus(("a.txt", "b.txt"), ByteTokenizer()).unvalidated == ()
    corpora = load_corpora(("a.txt", "c.txt"), ByteTokenizer())
    assert [corpus.valid.tokens.tobytes() for corpus in corpora] == [b"a" * 46, b"c" * 50]
    assert capsys.readouterr().err == ""


def test_sources_of_records_may_differ_in_shape_format_and_columns():
    Path("a.csv").write_text("review\nFine.\n")
    Path("b.jsonl").write_text(json.dumps({"question": "Q", "answer": "a"}))
    assert [file.shape for file in read_sources(["a.csv", "b.jsonl"], ["text=review"])] == ["texts", "chats"]
    with pytest.raises(ValueError, match="no column 'absent'"):
        read_sources(["a.csv", "b.jsonl"], ["text=review", "rating=absent"])

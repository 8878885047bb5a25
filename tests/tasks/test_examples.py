import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from palm_flash.data import chat
from palm_flash.data.examples import demonstrations, encode, stretches
from palm_flash.data.order import Buckets
from palm_flash.data.records import Record, prompt_record
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.tasks.shared.accuracy import pair_accuracy, wilson_interval
from palm_flash.tasks.shared.batches import pad
from palm_flash.tasks.shared.policy import actions

BYTES, END = ByteTokenizer(), 255
TEXT = st.text(max_size=24)


@settings(derandomize=True, deadline=None, database=None)
@given(TEXT, TEXT, TEXT, st.integers(2, 40))
def test_truncation_keeps_the_responses_and_the_end_of_the_prompt(prompt, chosen, rejected, seq_len):
    example = encode(Record("", prompt, chosen, rejected), BYTES, seq_len, predicted=True)
    whole_prompt, whole = BYTES.encode(prompt) or [END], [[*BYTES.encode(text), END] for text in (chosen, rejected)]
    assert example.length <= seq_len and example.prompt == whole_prompt[-len(example.prompt) :]
    assert all(kept and kept == response[: len(kept)] for kept, response in zip(example.responses, whole))
    assert example.responses == whole or example.length == seq_len
    assert len(example.prompt) >= min(len(whole_prompt), seq_len // 2)
    assert example.responses == whole or len(example.prompt) <= seq_len // 2
    assert example.truncated == ((example.prompt, example.responses) != (whole_prompt, whole))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(TEXT, st.text("ab ", max_size=8), st.booleans()), min_size=1, max_size=5), st.integers(20, 200)
)
def test_every_learned_turn_is_learned_once_with_its_end_token_at_any_length(turns, seq_len):
    messages = [m for q, a, on in turns for m in (chat.Message("user", q), chat.Message("assistant", a, on))]
    record = Record("", "", "", context=tuple(messages[:-1]), replies=((messages[-1],),))
    for layout in (1, 2):
        examples = demonstrations(record, BYTES, seq_len, layout)
        learned = [e.responses[0][begin:end] for e in examples for begin, end in stretches(e.marks[0])]
        contents = (answer.removeprefix(" " * (layout == 2)) for _, answer, on in turns if on)
        assert learned == [[*BYTES.encode(f" {content}"), END] for content in contents]
        assert all(e.length <= seq_len and bytes(e.prompt).endswith(b"Assistant:") for e in examples)


def test_a_rollout_is_encoded_as_the_record_with_that_reply():
    asked = prompt_record([{"role": "user", "content": "Hi"}])
    example = encode(asked.answered(" Hello"), BYTES, 99, predicted=False, layout=2)
    assert example.rows == [([*b"\n\nHuman: Hi", END, *b"\n\nAssistant:"], [*b" Hello", END])]


def test_masks_come_from_lengths_even_where_the_end_token_is_the_pad_id():
    batch = pad([([0, 5], [0, 7, 0]), ([3], [0] * 15), ([], [])], torch.device("cpu"))
    assert batch["tokens"].shape == (3, 16) and batch["mask"].sum(dim=1).tolist() == [5, 16, 0]
    assert [row.nonzero()[:, 0].tolist() for row in actions(batch)] == [[1, 2, 3], list(range(15)), []]


def test_a_pass_takes_each_example_once_in_batches_of_similar_length():
    lengths = torch.randint(1, 1000, (512,))
    buckets = Buckets(lengths.tolist(), 8, seed=0)
    first, second = ([buckets[step] for step in range(start, start + 64)] for start in (0, 64))
    assert sorted(index for batch in first for index in batch) == list(range(512)) and first != second
    assert sum(8 * lengths[batch].max() for batch in first) < 1.1 * lengths.sum()
    assert Buckets(lengths.tolist(), 8, seed=0)[70] == second[6]


def test_left_over_examples_make_a_smaller_batch():
    buckets = Buckets(range(21), 8, seed=0, drop_last=False)
    assert buckets.per_pass == 3 and sorted(i for step in (3, 4, 5) for i in buckets[step]) == list(range(21))


def test_the_interval_is_wilsons():
    assert wilson_interval(0.5, 100) == pytest.approx([0.4038, 0.5962], abs=1e-4)
    assert wilson_interval(1.0, 10) == pytest.approx([0.7225, 1.0], abs=1e-4)


def test_a_tie_counts_half_for_the_model_and_for_the_longer_reply():
    pairs = [("long", "a"), ("a", "long"), ("a", "b"), ("a", "long")]
    examples = [encode(Record("", "", *pair), BYTES, 2, predicted=False) for pair in pairs]
    figures = pair_accuracy(torch.tensor([1.0, 2.0, 0.0, -1.0]), examples)
    assert (figures["valid_accuracy"], figures["baseline_accuracy"]) == (0.625, 0.375)

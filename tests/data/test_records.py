import json
import os
import random
import re
from pathlib import Path

import pytest

from palm_flash.data import v1
from palm_flash.data.records import Record, from_rows, hold_out, read_file_as_version_2, read_records
from palm_flash.data.records.holdout import hold_out_each

DATA = os.environ.get("PALM_FLASH_TEST_DATA") and Path(os.environ["PALM_FLASH_TEST_DATA"]).resolve()
HI = "\n\nHuman: Hi\n\nAssistant:"


def read(*rows):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_records("a.jsonl")


def chat(*contents, first=0):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents, first)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Fine", "id": 7}, ("", "Fine")),
        ({" Text": "Fine", "RATING": "4,5"}, ("", "Fine", None, 4.5)),
        ({"prompt": "Q", "response": " A", "rating": 0}, ("Q", " A", None, 0.0)),
        ("Q", ("Q",)),
        ({"prompt": "Q"}, ("Q",)),
        ({"prompt": "Q", "chosen": "so a", "rejected": "so b"}, ("Q", "so a", "so b")),
        ({"chosen": "It was good", "rejected": "It was grim"}, ("It was", " good", " grim")),
        ({"chosen": "I can", "rejected": "I can't"}, ("I", " can", " can't")),
        ({"chosen": "Yes.", "rejected": "Yes!"}, ("Yes", ".", "!")),
        ({"chosen": "same", "rejected": "same"}, ("same", "", "")),
        ({"chosen": "", "rejected": ""}, ("", "", "")),
        ({"chosen": f"{HI} a{HI} I do", "rejected": f"{HI} a{HI} I go"}, (f"{HI} a{HI}", " I do", " I go")),
        (chat("Hi", "a", "Hi", "b"), (f"{HI} a{HI}", " b")),
        (chat("Hi"), (HI,)),
        ({"prompt": chat("Hi")}, (HI,)),
        ({"messages": [{"role": "system", "content": "S"}, *chat("Hi", "a")]}, (f"\n\nSystem: S{HI}", " a")),
        ({"prompt": chat("Hi"), "response": "a"}, (HI, " a")),
        ({"messages": chat("Hi", "a"), "response": "a"}, (HI, " a")),
        ({"chosen": chat("Hi", "a"), "rejected": chat("Hi", "b")}, (HI, " a", " b")),
        ({"prompt": "Hi", "chosen": chat("Hi", "a"), "rejected": chat("Hi", "b")}, (HI, " a", " b")),
        ({"prompt": chat("Hi"), "chosen": chat("a", first=1), "rejected": chat("b", first=1)}, (HI, " a", " b")),
        ({"chosen": chat("Hi", "a", "Hi", "b"), "rejected": chat("Hi", "c")}, (HI, f" a{HI} b", " c")),
    ],
)
def test_each_shape_becomes_a_prompt_and_responses(row, expected):
    assert read(row) == [Record("a.jsonl:1", *expected)]


@pytest.mark.parametrize(("name", "header"), [("a.txt", ""), ("a.csv", "Prompt\n")])
def test_a_list_of_prompts_keeps_its_commas(name, header):
    Path(name).write_text(f"{header}Well, why; how?\n\n007\n")
    assert [(r.prompt, r.response) for r in read_records(name)] == [("Well, why; how?", None), ("007", None)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a", "rating": 1}, {"text": "b"}], ":2: there is no 'rating'"),
        ([{"text": "a", "rating": None}, {"text": "b", "rating": 1}], ":1: there is no 'rating'"),
        ([{"prompt": "a", "response": "b"}, {"prompt": "a"}], ":2: there is no 'response'"),
        ([{"prompt": "a", "response": "b"}, {"response": "b"}], ":2: there is no 'prompt'"),
        ([{"chosen": "a"}], ":1: there is no 'rejected'"),
        ([{"prompt": "a", "rating": 1}], ":1: there is a 'rating' but no 'response'"),
        ([{"prompt": "a", "text": "b"}], ":1: 'text' beside 'prompt'"),
        ([{"review": "a"}], ":1: none of ['review'] is a known field"),
        ([{"text": "a", "Text": "b"}], ":1: two fields differ only in case"),
        ([{"text": 7}], ":1: found 7 where text belongs"),
        ([{"text": "\ud83d"}], ":1: the text holds '\\ud83d'"),
        ([{"text": "a", "rating": "1,234"}], ":1: the comma in the rating 1,234"),
        *(([{"text": "a", "rating": bad}], ":1: the rating") for bad in [float("nan"), "inf", "1_0", 10**400, [4]]),
        ([[{"role": "tool", "content": "a"}]], ":1: the message"),
        ([{"messages": "Hi"}], ":1: found 'Hi' where messages belong"),
        ([{"instruction": "Q", "output": ["a", "b"]}], ":1: a reply is a list of texts"),
        ([{"completion": chat("b", first=1)}], ":1: there is no 'prompt'"),
        ([{"completion": "b"}], ":1: there is no 'prompt'"),
        ([{"messages": chat("Hi", "a"), "response": "b"}], ":1: the messages end with a reply"),
        ([{"question": "Q", "choices": ["1", "0"], "answer": "0"}], ":1: the answer '0' is ambiguous"),
        ([{"question": "Q", "choices": "['x' 'y']", "answer": "0"}], ":1: the choices are a list as Python prints"),
        ([{"question": " ", "answer": "b"}], ":1: the question is empty"),
        *(
            (
                [{"prompt": "Q", "chosen": "a", "rejected": "b"}, {"chosen": "a", "rejected": "b", **rest}],
                ":2: there is no",
            )
            for rest in ({}, {"prompt": None}, {"prompt": ""})
        ),
        ([[*chat("Hi"), {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}]], ":1: the message {"),
        ([{"conversations": [{"from": "function_call", "value": "{}"}]}], ":1: the message {"),
        ([chat([{"type": "image_url", "image_url": "a.png"}], "a")], ":1: a message has a part of type 'image_url'"),
        ([[{"role": "assistant", "content": "a", "weight": 0.5}]], ":1: a message has the weight 0.5"),
        ([{"chosen": chat("Hi"), "rejected": chat("Hi", "a")}], ":1: a reply has no assistant message"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(rows, message):
    with pytest.raises(ValueError) as error:
        read(*rows)
    assert str(error.value).startswith("a.jsonl" + message)


@pytest.mark.parametrize("form", ["{0}|{1}", "|{0}", "\n\nHuman: {0}\n\nAssistant: {1}\n\nHuman: Hi\n\nAssistant:|a"])
def test_holding_out_keeps_each_prompt_on_one_side(form):
    rng = random.Random(0)
    topics = [rng.randrange(100) for _ in range(400)]
    records = [Record(str(i), *form.format(topic, i).split("|")) for i, topic in enumerate(topics)]
    train, valid = hold_out(records, 0.1, seed=1)
    assert sorted(train + valid, key=lambda record: int(record.where)) == records
    assert not {topics[int(record.where)] for record in train} & {topics[int(record.where)] for record in valid}
    assert abs(len(valid) - 40) <= 2
    assert hold_out(records, 0.1, seed=1)[1] == valid != hold_out(records, 0.1, seed=2)[1]


def test_holding_out_fills_both_sides_or_says_why_not():
    common, rare = [Record("", "common")] * 50, [Record("", "rare")]
    for seed in range(5):
        assert hold_out(common + rare, 0.001, seed) == hold_out(common + rare, 0.1, seed) == (common, rare)
        assert all(hold_out(common + rare, 0.999, seed))
    with pytest.raises(ValueError, match="2 different prompts"):
        hold_out(common, 0.1, 0)
    with pytest.raises(ValueError, match="between 0 and 1"):
        hold_out(common + rare, 1.0, 0)


def test_dialogues_that_open_with_one_greeting_are_held_out_by_whole_prompt():
    train, valid = hold_out(read(*(chat("Hi", "Yes?", f"{n % 20}?", f"{n}") for n in range(40))), 0.1, seed=0)
    assert len(valid) == 4 and not {record.prompt for record in train} & {record.prompt for record in valid}


@pytest.mark.skipif(not DATA, reason="PALM_FLASH_TEST_DATA is not set")
def test_public_feedback_reads_whole():
    pairs = read_records(DATA / "hh-rlhf/helpful-base.jsonl.gz")
    assert len(pairs) == 2354 and all(pair.prompt.endswith("\n\nAssistant:") for pair in pairs)
    assert all(pair.is_chat for pair in pairs)
    rated = read_records(DATA / "sst5/dev.jsonl")
    assert len(rated) == 1101 and {record.rating for record in rated} == {1, 2, 3, 4, 5}


def reply(text, *replies, **more):
    return {"role": "assistant", "text": text, "replies": list(replies), **more}


TREE = [reply("a", {"role": "prompter", "text": "R"}, rank=0), reply("b", rank=1)]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": {"role": "prompter", "text": "Q", "replies": TREE}}, "replies"),
        ({"prompt": "Q", "replies": TREE}, "replies"),
        ({"prompt": "Q", "responses": [reply("a"), reply("b")]}, "responses"),
        ({"prompt": "Q", "completions": ["a", "b"]}, "completions"),
        ({"text": "Q", "role": "prompter"}, "role"),
        ({"text": "Q", "speaker": "user"}, "speaker"),
        ({"text": "a", "in_reply_to_id": 1}, "in_reply_to_id"),
        ({"messages": chat("Q", "a", "R", "b"), "loss_mask": [0, 0, 0, 1]}, "loss_mask"),
        ({"messages": [*chat("Q"), reply("a", label=False)]}, "label"),
        ({"text": "a", "message_id": "2", "parent_id": "1"}, "parent_id"),
        ({"messages": [*chat("Q"), reply("a", rank=0), reply("b", rank=1)]}, "rank"),
        ({"messages": [*chat("Q"), reply("a", masked=True)]}, "masked"),
        ({"messages": [*chat("Q"), reply("a", train_detail=[{"end_offset": 2, "train": False}])]}, "train_detail"),
        ({"question": "Q", "context": [["Title", ["One.", "Two."]]], "answer": "a"}, "context"),
        ({"question": "Q", "choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answer": "A"}, "choices"),
    ],
)
def test_structure_that_is_not_understood_is_refused_and_the_only_flag_advised_leaves_it_out(row, column):
    with pytest.raises(ValueError, match=r"^records:1: ") as error:
        from_rows([row])
    assert re.findall(r"\w+=\w+", str(error.value)) == [f"unused={column}"]
    assert column in from_rows([row], [f"unused={column}"]).describe().partition("unused: ")[2]


def test_two_numbered_replies_need_a_verdict_that_names_one():
    row = {"prompt": "Q", "response_0": "a", "response_1": "b"}
    with pytest.raises(ValueError, match=r":1: .* nothing says which is the better.*label=COLUMN"):
        from_rows([row | {"safer": 1}])
    records = from_rows([row | {"safer": 1}, row | {"safer": 0}], ["label=safer"]).records
    assert [(record.response, record.rejected, record.rating) for record in records] == [
        ("b", "a", None),
        ("a", "b", None),
    ]
    for verdict in (2, 0.5, True, "tie", "tie (bothbad)", 10):
        with pytest.raises(ValueError, match=r":1: 'label' is .* names neither"):
            from_rows([row | {"label": verdict}])


@pytest.mark.parametrize("value", ["word " * 30, [{"title": "T", "sentences": ["word " * 15] * 2}]])
def test_long_text_that_is_left_out_earns_one_warning(value):
    rows = [{"question": "Q", "answer": "a", "id": "7", "story": story} for story in ("short", value, value)]
    (warning,) = from_rows(rows).warnings
    assert warning.startswith("records:2: 'story' holds long text") and warning in from_rows(rows).describe()
    assert from_rows(rows, ["unused=story"]).warnings == ()


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|im_end|>\n", "</s>"])
def test_a_spelled_end_token_earns_a_warning(end):
    with pytest.warns(UserWarning, match=r"a\.jsonl:2: the reply ends with .* learned as letters"):
        read({"prompt": "Q", "completion": "a </s> b"}, {"prompt": "Q", "completion": f"Sports{end}"})


def test_rows_in_memory_read_as_a_file_does():
    datasets = pytest.importorskip("datasets")
    rows = [{"question": "Q", "answer": "a", "rating": 1}, {"question": "R", "answer": "b", "rating": 2}]
    assert from_rows(datasets.Dataset.from_list(rows), name="a.jsonl").records == read(*rows)
    with pytest.raises(ValueError, match=r"^records:2: found 7 where text belongs"):
        from_rows([{"text": "a"}, {"text": 7}])
    with pytest.raises(ValueError, match="give a list with a dict for each record"):
        from_rows({"text": ["a", "b"]})


def test_version_1_reads_its_seven_fields_as_plain_text():
    marked = [*chat("Hi"), {"role": "assistant", "content": "a", "weight": 0}]
    read({"messages": marked, "system": "S"})
    (record,) = v1.read_file("a.jsonl").records
    assert record == Record("a.jsonl:1", HI, " a") and not record.is_chat
    read({"prompt": "Q", "context": "I", "response": "a"})
    assert v1.read_file("a.jsonl").records == [Record("a.jsonl:1", "Q", "a")]


def test_a_known_mark_can_be_left_out_too():
    rows = [[*chat("Q"), {"role": "assistant", "content": "a", "loss_weight": 0.5}]]
    assert from_rows(rows, ["unused=loss_weight"]).records[0].replies[0][0].learned


def test_version_2_read_neither_a_loss_weight_nor_a_passage_beside_an_input():
    (record,) = read([*chat("Q"), {"role": "assistant", "content": "a", "loss_weight": 0}])
    assert read_file_as_version_2("a.jsonl").records[0].replies[0][0].learned and not record.replies[0][0].learned
    (record,) = read({"input": "Hi", "passage": "P"})
    assert read_file_as_version_2("a.jsonl", replies=False).records[0].prompt == HI != record.prompt


@pytest.mark.parametrize(
    "row",
    [
        {"question": "7 or 5?", "choices": ["5", "7"], "answer": 1},
        {"question": "Which?", "choices": ["5", "7"], "answer": 1.0},
        {"question": "Which?", "choices": [5, 7], "answer": 1},
        {"question": "Which?", "options": "[5, 7]", "answer": "B"},
        {"question": "Which?", "A": "5", "B": "7", "C": "", "answer": "B"},
    ],
)
def test_an_index_or_letter_is_learned_as_the_text_of_its_choice(row):
    (record,) = from_rows([row]).records
    assert record.response == " 7" and "5" in record.prompt and "7" in record.prompt


def test_columns_named_a_and_b_are_choices_only_if_the_answer_names_one():
    (record,) = from_rows([{"question": "Sum?", "a": "5", "b": "7", "answer": "12"}]).records
    assert record.columns == {"a": "5", "b": "7"} and "5" not in record.prompt


def test_sides_that_only_name_two_replies_are_refused_with_the_flags_that_read_them():
    rows = [{"prompt": "Q", "response_a": "x", "response_b": "y", "chosen": "B", "rejected": "A"}]
    with pytest.raises(ValueError, match="names one of two replies") as error:
        from_rows(rows)
    file = from_rows(rows, re.findall(r"\w+=\w+", str(error.value)))
    assert file.records == [Record("records:1", "Q", "y", "x")] and "response_a (as reply)" in file.describe()


@pytest.mark.parametrize(
    "row", [{"source": "Q", "target": "a"}, {"system": "S", "chat": "USER: Q"}, {"data": [{"text": "a"}]}]
)
def test_no_column_is_advised_where_it_would_be_misread(row):
    with pytest.raises(ValueError, match="--columns FIELD=COLUMN"):
        from_rows([row])


def test_a_spelled_end_token_in_an_earlier_reply_earns_a_warning():
    assert "learned as letters" in from_rows([chat("Q", "a<|endoftext|>", "R", "b")]).describe()


def test_a_prompt_that_one_source_holds_out_is_trained_on_in_none():
    sources = [[Record("", f"Q{n}", "a") for n in range(count)] for count in (200, 150)]
    splits = hold_out_each(sources, 0.1, seed=0)
    trained = {record.prompt for train, _ in splits for record in train}
    for records, (train, valid) in zip(sources, splits):
        assert len(train) + len(valid) == len(records) and valid and trained.isdisjoint(r.prompt for r in valid)
    with pytest.raises(ValueError, match="held out by another"):
        hold_out_each([sources[0], hold_out(sources[0], 0.1, 0)[1]], 0.1, seed=0)

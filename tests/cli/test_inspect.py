"""Every published shape of record, as `inspect` shows it."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from support import ROOT

from palm_flash.cli import main
from palm_flash.data.records import read_records

END = "<|endoftext|>"
S, H, A = "\n\nSystem: ", "\n\nHuman: ", "\n\nAssistant:"
Q = f"{H}Q{END}{A}"
TWICE = f"{Q} a{END}{H}R{END}{A}"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def sharegpt(*values):
    return [{"from": ("human", "gpt")[i % 2], "value": value} for i, value in enumerate(values)]


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*rows, flags=()):
        Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        main(["inspect", "--data", "a.jsonl", *flags])
        out, run.err = capsys.readouterr()
        return out if "\x1b" in out else [json.loads(line) for line in out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("row", "prompt", "learned", "more"),
    [
        ({"prompt": "Q", "completion": " a", "id": 7}, "Q", [" a"], {"text": f"Q a{END}", "columns": {"id": 7}}),
        ({"prompt": "Q", "completion": " a", "label": True}, "Q", [" a"], {"rating": 1}),
        ({"prompt": "Q", "completion": " a", "label": False}, "Q", [], {"rating": 0}),
        ({"prompt": "Q", "completion": " a", "label": False, "rating": 2}, "Q", [], {"rating": 2}),
        ({"prompt": "Q", "completion": " a", "label": 3}, "Q", [" a"], {"rating": 3}),
        ({"messages": [user("Q"), assistant("a")], "kto_tag": False}, Q, [], {"rating": 0}),
        ({"text": "a", "label": 0}, "a", ["a"], {"rating": 0}),
        ({"text": "a", "label": "sad", "user": "b"}, "a", ["a"], {"columns": {"label": "sad", "user": "b"}}),
        ({"prompt": "2+3?", "answer": 5}, "2+3?", [], {"columns": {"answer": 5}}),
        ({"instruction": "Q", "input": "", "output": "a", "text": "Q a"}, Q, [" a"], {"columns": {"text": "Q a"}}),
        ({"instruction": "Q", "input": "I", "output": "a"}, f"{H}Q\n\nI{END}{A}", [" a"], {}),
        ({"instruction": "Q", "context": "I", "response": "a"}, f"{H}Q\n\nI{END}{A}", [" a"], {}),
        ({"input": "Q", "output": "a"}, Q, [" a"], {}),
        ({"article": "I", "question": "Q", "answer": "a"}, f"{H}Q\n\nI{END}{A}", [" a"], {}),
        ({"question": "Q", "choices": ["a", "b"], "solution": "a"}, f"{H}Q\n\na\nb{END}{A}", [" a"], {}),
        (
            {"passage": "I", "question": "Q", "options": ["x", "y"], "answer": 1},
            f"{H}Q\n\nI\n\nx\ny{END}{A}",
            [" y"],
            {},
        ),
        ({"prompt": "Q", "context": "I", "response": " a"}, "I\n\nQ", [" a"], {"columns": {}}),
        ({"prompt": "Q", "context": "", "response": " a"}, "Q", [" a"], {}),
        ([user("Q"), assistant("a", loss_weight=0), user("R"), assistant("b", loss_weight=1.0)], TWICE, [" b"], {}),
        ({"question": "Q", "answer": 5}, Q, [" 5"], {"columns": {"answer": 5}}),
        ({"problem": "Q", "solution": "a", "answer": "5"}, Q, [" a"], {"columns": {"answer": "5", "solution": "a"}}),
        ({"system_prompt": "S", "question": "Q", "response": "a"}, f"{S}S{END}{Q}", [" a"], {}),
        ({"system": "S", "prompt": "Q", "response": "a"}, f"{S}S{END}{Q}", [" a"], {}),
        ({"instruction": "R", "output": "b", "history": [["Q", "a"]]}, TWICE, [" a", " b"], {}),
        ({"conversations": sharegpt("Q", "a", "R", "b"), "system": "S"}, f"{S}S{END}{TWICE}", [" a", " b"], {}),
        ({"messages": json.dumps([user("Q"), assistant("a")])}, Q, [" a"], {}),
        ([user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "text": "a"}])], Q, [" a"], {}),
        ([user("Q"), assistant("a", weight=0), user("R"), assistant("b")], TWICE, [" b"], {}),
        ([user("Q"), assistant("a"), user("R"), assistant("b", train=False)], TWICE, [" a"], {}),
        ([user("Q"), assistant("a"), user("R")], TWICE, [" a"], {}),
        ({"prompt": [user("Q"), assistant("It is")]}, f"{Q} It is", [], {"text": f"{Q} It is"}),
        ({"prompt": [user("Q"), assistant("It is")], "completion": [assistant(" a")]}, f"{Q} It is", [" a"], {}),
        ({"prompt": [user("Q"), assistant("a"), user("R")], "completion": [assistant("b")]}, TWICE, [" b"], {}),
        ({"prompt": f"{H}Q{A}", "response": " a"}, Q, [" a"], {}),
        ([user("Q"), assistant("a", loss=False), user("R"), assistant("b", loss=True)], TWICE, [" b"], {}),
        ([user([{"type": "text", "value": "Q"}]), assistant([{"type": "text", "content": "a"}])], Q, [" a"], {}),
        ({"question": "Q", "answer": f"{H}R{A} a"}, Q, [f" {H}R{A} a"], {}),
        ({"completion": [user("Q"), assistant("a")], "label": False}, Q, [], {"rating": 0}),
        ({"problem": "Q", "messages": [user("Q"), assistant("a")]}, Q, [" a"], {"columns": {"problem": "Q"}}),
        ({"prompt": "Q", "response": "a", "messages": [user("Q"), assistant("a")]}, "Q", ["a"], {}),
        ({"prompt": "Q", "response": "a", "context": [1, 2], "options": {"seed": 0}}, "Q", ["a"], {}),
        ({"prompt": "x or y?", "response": "x", "choices": ["x", "y"]}, "x or y?", ["x"], {}),
        ({"messages": [user("Q"), assistant("a")], "rejected_response": "b"}, Q, [" a"], {"rejected": None}),
        ({"chosen": f"{H}Q{A} a{H}R{A} b", "rejected": f"{H}Q{A} a{H}R{A} c"}, TWICE, [" a", " b"], {"rejected": " c"}),
        *(
            (pair, prompt, [" a"], {"rejected": " b", "columns": {}})
            for pair, prompt in [
                ({"instruction": "Q", "input": "I", "chosen": "a", "rejected": "b"}, f"{H}Q\n\nI{END}{A}"),
                ({"system": "S", "question": "Q", "chosen": "a", "rejected": "b"}, f"{S}S{END}{Q}"),
                ({"question": "Q", "chosen": f"{H}Q{A} a", "rejected": f"{H}Q{A} b"}, Q),
                ({"instruction": "Q ", "chosen": sharegpt("Q", "a"), "rejected": sharegpt("Q", "b")}, Q),
                ({"input": "Q", "output_1": "b", "output_2": "a", "label": 2}, Q),
                ({"input": "Q", "output_2": "b", "output_1": "a", "preference": "1"}, Q),
                ({"query": "Q", "response_a": "b", "response_b": "a", "winner": "model_b"}, Q),
                ({"system": "", "input": "Q", "chosen": "a", "rejected": "b"}, Q),
                ({"instruction": "Q", "chosen_response": "a", "rejected_response": "b"}, Q),
                ({"query": "Q", "response": "a", "rejected_response": "b"}, Q),
                ({"system": "S", "prompt": "Q", "chosen": sharegpt("Q", "a"), "rejected": "b"}, f"{S}S{END}{Q}"),
                ({"conversations": sharegpt("Q"), "chosen": sharegpt("", "a")[1], "rejected": assistant("b")}, Q),
                (
                    {
                        "input": {"messages": [user("Q")]},
                        "preferred_output": [assistant("a")],
                        "non_preferred_output": [assistant("b")],
                    },
                    Q,
                ),
            ]
        ),
    ],
)
def test_each_shape_gives_its_whole_prompt_and_learns_its_replies(inspect, row, prompt, learned, more):
    (line,) = inspect(row)
    assert line | {"where": "a.jsonl:1", "prompt": prompt, "learned": learned} | more == line


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"user query": "Q", "bot_reply": "a"}, "Q", "a"),
        ({"prompt": "Q", "modelResponse": "a"}, "Q", "a"),
        ({"task": "Q", "chosen": "a", "rejected": "b"}, "Q", "a"),
        ({"text": "Q", "chosen": "a", "rejected": "b"}, "Q", "a"),
        ({"x": "Why?", "chosen": "a", "rejected": "b"}, "Why?", "a"),
        ({"prompt": "R", "messages": sharegpt("Q", "a", "R"), "chosen": "b", "rejected": "c"}, TWICE, " b"),
        ({"instruction": "Do", "messages": sharegpt("Q", "a")}, f"{S}Do{END}{Q}", " a"),
        ({"article": "Q", "summary": "a", "id": "7"}, "Q", "a"),
        ({"chat": sharegpt("Q", "a")}, Q, " a"),
        ({"sentence": "a", "label": 1}, "a", "a"),
        ({"text": "Q", "output": "a"}, "Q", "a"),
        ({"context": "Q", "text": "a"}, "Q", "a"),
        ({"question": "Q", "text": "a"}, Q, " a"),
        ({"messages": [user("Q")], "completion": "a"}, Q, " a"),
        ({"prompt": "Q", "choices": ["x", "y"], "response": "a"}, f"{H}Q\n\nx\ny{END}{A}", " a"),
        ({"prompt": [user("Q")], "context": "S", "response": "a"}, f"{S}S{END}{Q}", " a"),
    ],
)
def test_a_column_that_would_be_lost_is_refused_with_the_columns_that_read_it(inspect, row, prompt, reply):
    with pytest.raises(SystemExit, match=r"a\.jsonl:1: ") as stop:
        inspect(row)
    flags = re.search(r"--columns( '\w+=[^']+'| \w+=\w+)+", str(stop.value))[0]
    (line,) = inspect(row, flags=shlex.split(flags))
    assert (line["prompt"], line["learned"][-1]) == (prompt, reply)


def test_columns_can_leave_one_out_and_must_exist(inspect):
    row = {"prompt": "Q", "context": "I", "response": "a"}
    assert inspect(row, flags=["--columns", "unused=context"])[0]["columns"] == {"context": "I"}
    for word, message in ("input=absent", "no column 'absent'"), ("answers=prompt", "give FIELD=COLUMN"):
        with pytest.raises(SystemExit, match=message):
            inspect(row, flags=["--columns", word])
    Path("b.csv").write_text("Film reviews\nReview;Stars\nFine;4,5\n")
    (record,) = read_records("b.csv", ["text=review", "rating=Stars"])
    assert (record.response, record.rating) == ("Fine", 4.5)


def test_it_opens_with_the_columns_and_ends_with_counts(inspect):
    rows = [{"conversations": [user("Q" * n), assistant("a", name="b")], "id": n} for n in (1, 2, 2000)]
    assert len(inspect(*rows, flags=["--limit", "1"])) == 1
    assert inspect.err.splitlines() == [
        "a.jsonl: 3 chats; columns used: conversations (as messages); unused: id, a message's name",
        "3 records, 2,078 tokens: shortest 26, median 27, longest 2025. 1 would be cut to 1024. "
        "sft would learn 9 tokens, from 3 records",
    ]


@pytest.mark.parametrize("reply", [40, 62, 63, 100])
def test_a_long_reply_leaves_the_prompt_half_of_the_length(inspect, reply):
    (line,) = inspect({"prompt": "p" * 40, "response": "R" * reply}, flags=["--seq-len", "64"])
    assert line["text"] == "p" * 32 + "R" * 32 and line["truncated"]


@pytest.mark.parametrize(("model", "learned"), [("run-v1", [" a", " b"]), ("reward-v1", [" b"])])
def test_a_version_1_model_keeps_its_layout(inspect, model, learned):
    (line,) = inspect(sharegpt("Q", "a", "R", "b"), flags=["--model", str(ROOT / "tests/fixtures" / model)])
    assert (line["text"], line["learned"]) == (f"{H}Q{A} a{H}R{A} b{END}", learned)


def test_a_terminal_gets_the_learned_text_in_green_and_no_control_characters_from_the_file(inspect, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    out = inspect(sharegpt("Q\x1b[2J", "a", "R", "b"))
    assert re.findall("\x1b\\[32m(.*?)\x1b", out) == [f" a{END}", f" b{END}"] and "Q\\x1b[2J" in out


def test_no_control_character_in_a_name_reaches_the_terminal(inspect):
    inspect({"text": "a", "\x1b[2Jid": 7})
    assert "\x1b" not in inspect.err and "\\x1b[2Jid" in inspect.err

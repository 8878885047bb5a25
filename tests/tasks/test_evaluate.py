import json
import math
import random
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash.cli import main
from palm_flash.data.corpus import Split
from palm_flash.data.files import find_files
from palm_flash.data.questions import Question, parse_columns, read_questions
from palm_flash.data.tokenizer import ByteTokenizer
from palm_flash.tasks.evaluate import answer
from palm_flash.tasks.pretrain.batches import bits_per_byte
from palm_flash.tasks.shared.accuracy import wilson_interval

BYTES = ByteTokenizer()


@pytest.fixture
def palm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    palm = small_palm(num_tokens=256).eval()
    palm.save_pretrained("model")
    return palm


@pytest.fixture
def evaluate(palm, capsys):
    def run(rows, *flags, name="a.jsonl"):
        Path(name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        main(["eval", "--model", "model", "--device", "cpu", "--data", name, *flags])
        return json.loads(capsys.readouterr().out)

    return run


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefgh", k=rng.randrange(1, 12))) for _ in range(count)]


def logprob(palm, context, target, seq_len=1024):
    tokens = torch.tensor([*(context.encode() or [255]), *target.encode()])[-seq_len - 1 :]
    return palm(tokens[None, :-1])[0].log_softmax(-1).gather(1, tokens[1:, None])[-len(target) :].sum().item()


@pytest.mark.parametrize("seq_len", [14, 64])
def test_batched_scores_equal_one_pass_for_each_text(palm, device, seq_len, capsys):
    questions = [Question("a:1", "choice", text, texts(3, n), n % 3, {}) for n, text in enumerate(texts(20, 99))]
    scores = [[logprob(palm, q.context, " " + choice, seq_len) for choice in q.choices] for q in questions]
    for question, own, given in zip(questions, scores, answer(palm.to(device), BYTES, questions, seq_len, 7)):
        per_character = [score / len(choice) for score, choice in zip(own, question.choices)]
        assert given.logprob == pytest.approx(own[question.gold], 1e-4)
        assert given.plain == (own[question.gold] == max(own))
        assert given.normalised == (per_character[question.gold] == max(per_character))
    assert ("lost their start" in capsys.readouterr().err) == (seq_len == 14)


def test_an_answer_longer_than_the_window_is_scored_whole_up_to_a_limit(palm, capsys):
    (given,) = answer(palm, BYTES, [Question("a:1", "choice", "ab", ["c" * 20, "d"], 0, {})], 8, 2)
    assert given.logprob == pytest.approx(logprob(palm, "ab", " " + "c" * 20), 1e-4)
    assert "1 of 1 records have an answer over 8 tokens" in capsys.readouterr().err
    with pytest.raises(ValueError, match="a:1: an answer takes 8,193 tokens"):
        answer(palm, BYTES, [Question("a:1", "choice", "ab", ["c" * 8192, "d"], 0, {})], 8, 2)


@pytest.mark.parametrize("trained", [False, True, None])
@pytest.mark.parametrize("context", ["", "ab"])
def test_starting_from_an_untrained_end_token_is_said_and_changes_no_score(palm, capsys, trained, context):
    palm.metadata = {} if trained is None else {"end_token_trained": trained}
    questions = [Question("a:1", "choice", text, ["c", "d"], 0, {}) for text in (context, "e")]
    assert answer(palm, BYTES, questions, 8, 2)[0].logprob == pytest.approx(logprob(palm, context, " c"), 1e-4)
    assert ("1 of 2 records start from the end token" in capsys.readouterr().err) == (trained is False and not context)


@pytest.mark.parametrize("context", ["", "ab"])
def test_a_model_that_expects_a_start_token_gets_it_before_the_context(palm, context):
    tokenizer = ByteTokenizer()
    tokenizer.start = [ord("^")]
    (given,) = answer(palm, tokenizer, [Question("a:1", "choice", context, ["c", "d"], 0, {})], 8, 2)
    assert given.logprob == pytest.approx(logprob(palm, f"^{context}", " c"), 1e-4)


def test_a_default_context_goes_only_to_records_that_have_none(palm, evaluate):
    rows = [{"query": "ab" * (n % 2), "choices": texts(3, n), "gold": 0} for n in range(40)]
    found = []
    for flags, start in (((), ""), (("--default-context", r"a\nb."), "a\nb.")):
        scores = [[logprob(palm, row["query"] or start, " " + text) for text in row["choices"]] for row in rows]
        found.append([torch.tensor(own).argmax().item() for own in scores])
        chosen = [row | {"gold": best} for row, best in zip(rows, found[-1])]
        assert evaluate(chosen, *flags)["accuracy"] == 1
    assert found[0] != found[1]
    with pytest.raises(SystemExit, match="only white space"):
        evaluate(rows, "--default-context", r"\n")


def test_a_default_context_is_said_to_do_nothing_for_a_text(palm, capsys):
    Path("a.txt").write_text("some words " * 20)
    main(["eval", "--model", "model", "--device", "cpu", "--data", "a.txt", "--default-context", "."])
    assert "--default-context is not used" in capsys.readouterr().err


def test_pairs_report_an_interval_chance_and_groups_and_a_tie_is_half(palm, evaluate):
    pairs = list(zip(texts(30, 0), texts(30, 1)))
    right = sum(logprob(palm, "", " " + good) > logprob(palm, "", " " + bad) for good, bad in pairs)
    rows = [{"sentence_good": good, "sentence_bad": bad, "UID": "x"} for good, bad in pairs]
    result = evaluate([*rows, {"sentence_good": "a", "sentence_bad": "a", "UID": "tie"}], "--by", "UID")
    assert result["accuracy"] == pytest.approx((right + 0.5) / 31) and result["chance"] == 0.5
    assert result["by"] == pytest.approx({"x": right / 30, "tie": 0.5})
    assert result["interval"] == wilson_interval(result["accuracy"], 31)
    table = "Good;Bad\n" + "".join(f"{good};{bad}\n" for good, bad in pairs)
    renamed = evaluate(table, "--columns", "sentence_good=Good", "sentence_bad=Bad", name="a.csv")
    assert renamed["accuracy"] == pytest.approx(right / 30)


def test_a_last_word_is_right_only_if_greedy_decoding_writes_all_of_it(palm, evaluate):
    with torch.no_grad():  # the model now repeats its last token
        for block in palm.layers:
            block.proj_out.weight.zero_()
    palm.save_pretrained("model")
    rows = [{"context": "xa", "continuation": word} for word in ("aaa", "aab", "baa", "a")]
    result = evaluate(rows, "--delimiter", "")
    assert result["accuracy"] == 0.5
    mean = sum(logprob(palm, "xa", row["continuation"]) for row in rows) / 4
    assert result["perplexity"] == pytest.approx(math.exp(-mean), 1e-4)
    assert evaluate([{"text": f"xa {row['continuation']}"} for row in rows], "--last-word") == evaluate(rows)


def test_choices_are_read_as_they_are_published(evaluate):
    rows = [(query, [f"{text}." for text in texts(3, n)], n % 3) for n, query in enumerate(texts(12, 99))]
    expected = evaluate([{"query": q, "choices": c, "gold": g} for q, c, g in rows])
    assert 0 < expected["accuracy"] < 1 and expected["chance"] == pytest.approx(1 / 3)
    arc = [{"question": q, "choices": {"text": c, "label": list("123")}, "answerKey": "123"[g]} for q, c, g in rows]
    assert evaluate(arc) == expected
    assert evaluate([{"ctx": q, "endings": c, "label": str(g)} for q, c, g in rows]) == expected
    assert evaluate([{"Question": q, "Choices": c, "Answer": "ABC"[g]} for q, c, g in rows]) == expected
    assert evaluate([{"prompt": q, "options": c, "answer": c[g]} for q, c, g in rows]) == expected
    assert evaluate([{"question": q, **dict(zip("ABC", c)), "answer": "ABC"[g]} for q, c, g in rows]) == expected
    piqa = [{"goal": q, "sol1": c[0], "sol2": c[1], "label": g % 2} for q, c, g in rows]
    assert evaluate(piqa) == evaluate([{"query": q, "choices": c[:2], "gold": g % 2} for q, c, g in rows])


@pytest.mark.parametrize("change", [{"gold": 2}, {"gold": -1}, {"gold": None}, {"choices": ["a"]}, {"query": 3}])
def test_a_bad_record_is_refused_by_line(evaluate, change):
    row = {"query": "q", "choices": ["a", "b"], "gold": 0}
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: "):
        evaluate([row, row | change])


def test_documents_pay_for_their_end_tokens_and_count_only_their_text(palm, evaluate):
    tokens = torch.tensor(list(b"\xffone\xfftwo\xff"))
    bits = palm(tokens[None], return_loss=True).item() * 8 / math.log(2)
    result = evaluate([{"text": "one"}, {"text": "two"}], "--batch-size", "1000000")
    assert (result["bytes"], result["bpb"]) == (6, pytest.approx(bits / 6, 1e-5))
    assert evaluate("x" * 200, "--split", "valid", name="a.txt")["bytes"] == 10
    with pytest.raises(SystemExit, match="--seq-len"):
        evaluate("text", "--seq-len", "16000000", name="a.txt")


def test_the_interval_is_wilsons():
    assert wilson_interval(81 / 263, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


def questions_of(*rows, columns=()):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_questions(find_files("a.jsonl"), parse_columns(columns))


@pytest.mark.parametrize("name", ["passage", "context", "article", "input"])
def test_text_beside_a_question_goes_before_it(palm, name):
    row = {name: "Ann has a red hat.", "question": "Its colour?", "options": ["red", "blue"], "answer": 0}
    assert questions_of(row)[0].context == "Ann has a red hat.\nIts colour?"
    assert questions_of(row, columns=(f"unused={name}",))[0].context == "Its colour?"
    assert questions_of(row | {"question": "Ann has a red hat. So?"})[0].context == "Ann has a red hat. So?"
    with pytest.raises(ValueError, match=f":1: '{name}' is not a text.*unused={name}"):
        questions_of(row | {name: [["Title", ["One."]]]})


def test_long_text_that_is_left_out_earns_a_warning_with_the_flag_that_reads_it(palm, capsys):
    row = {"support": "word " * 30, "question": "Q", "options": ["a", "b"], "answer": None, "label": "B"}
    assert [question.gold for question in questions_of(row, row)] == [1, 1]
    assert capsys.readouterr().err.count("passage=support") == 1
    assert questions_of(row, columns=("passage=support",))[0].context == "word " * 30 + "\nQ"
    assert capsys.readouterr().err == ""


def test_no_column_that_is_named_with_columns_hides_another(palm):
    row = {"passage": "P", "fact": "F", "hint": "H", "question": "Q", "options": ["a", "b"], "answer": 0}
    assert questions_of(row, columns=("passage=fact", "passage=hint"))[0].context == "P\nF\nH\nQ"
    with pytest.raises(ValueError, match="given twice"):
        questions_of(row, columns=("query=fact", "query=hint"))


def test_a_choice_of_contexts_scores_the_continuation_that_they_share(palm, evaluate):
    rows = [{"context_options": texts(2, n), "continuation": "full."} for n in range(20)]
    scores = [[logprob(palm, context, " full.") for context in row["context_options"]] for row in rows]
    rows = [row | {"gold": own.index(max(own))} for row, own in zip(rows, scores)]
    assert {row["gold"] for row in rows} == {0, 1} and evaluate(rows)["accuracy"] == 1


def test_a_delimiter_scores_as_the_same_words_at_the_end_of_each_query(evaluate):
    rows = [{"query": query, "choices": texts(4, n), "gold": n % 4} for n, query in enumerate(texts(60, 99))]
    longer = [row | {"query": row["query"] + "\nAnswer:"} for row in rows]
    assert evaluate(rows, "--delimiter", r"\nAnswer: ") == evaluate(longer)


@pytest.mark.parametrize(("size", "stride"), [(1, 3), (7, 3), (8, 1), (9, 3), (40, 1), (41, 3), (44, 4), (45, 8)])
def test_a_stride_scores_each_token_once_after_the_earlier_tokens_of_its_window(palm, device, size, stride):
    tokens, nats = torch.tensor([255, *random.Random(0).choices(range(255), k=size)]), 0
    for place in range(size):
        start = next(start for start in range(0, size, stride) if start + 8 > place)
        assert place - start >= min(8 - stride, place)
        nats -= palm(tokens[None, start : place + 1])[0, -1].log_softmax(-1)[tokens[place + 1]].item()
    bits = bits_per_byte(palm.to(device), Split(tokens[1:].numpy(), size), 8, 3, 255, stride=stride)
    assert bits == pytest.approx(nats / math.log(2) / size, 1e-4)


@pytest.mark.parametrize("bos", [7, 255])
@pytest.mark.parametrize("stride", [2, 8])
def test_a_start_token_comes_before_the_first_document_too_and_is_never_scored(palm, bos, stride):
    palm.tokenizer = ByteTokenizer()
    palm.tokenizer.start = [bos]
    tokens, nats = torch.tensor([bos, *b"a cat.", 255, bos, *b"it sat", 255, bos, *b"up", 255, bos]), 0
    for place in set(range(20)) - {7, 15, 19}:
        start = next(start for start in range(0, 20, stride) if start + 8 > place)
        nats -= palm(tokens[None, start : place + 1])[0, -1].log_softmax(-1)[tokens[place + 1]].item()
    bits = bits_per_byte(palm, Split(tokens[1:].numpy(), 14), 8, 2, 255, stride=stride)
    assert bits == pytest.approx(nats / math.log(2) / 14, 1e-4)


def test_the_stride_flag(palm, evaluate):
    text, flags = "".join(texts(9, 0)), ("--seq-len", "8")
    expected = bits_per_byte(palm, Split(torch.tensor(list(text.encode())).numpy(), len(text)), 8, 1, 255, stride=2)
    assert evaluate(text, *flags, "--stride", "2", name="a.txt")["bpb"] == pytest.approx(expected, 1e-5)
    assert evaluate(text, *flags, name="a.txt")["bpb"] != pytest.approx(expected, 1e-5)
    for stride in ("0", "9"):
        with pytest.raises(SystemExit, match="stride"):
            evaluate(text, *flags, "--stride", stride, name="a.txt")

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
from pathlib import Path

import pytest

from palm_flash.data import tables
from palm_flash.data.corpus import load_corpus
from palm_flash.data.examples import encode
from palm_flash.data.files import find_files
from palm_flash.data.questions import read_questions
from palm_flash.data.records import read_file, read_records
from palm_flash.data.tokenizer import ByteTokenizer

ROWS = [('Café, "très"\nbien', 4.0), ("NA", 1.5), ("007", 3.0)]
OBJECTS = [{"text": text, "rating": rating} for text, rating in ROWS]
CELL = '"Café, ""très""\nbien"'
FORMS = {
    "plain.csv": f"text,rating\n{CELL},4\nNA,1.5\n007,3\n",
    "excel.CSV": f"\ufeff Text ,RATING,\n{CELL},4.0,\nNA,1.5,\n007,3,\n,,\n".replace("\n", "\r\n"),
    "german.csv": f"sep=;\nReviews, text and rating;\n\ntext;rating\n{CELL};4\n;\nNA;1,500\n007;3,0",
    "titled.csv": f"Reviews, text, and stars\ntext,rating\n{CELL},4\nNA,1.5\n007,3\n",
    "named.tsv": f"Text\n\nid\ttext\trating\n1\t{CELL}\t4\n2\tNA\t1.5\n3\t007\t3\n",
    "spaced.csv": f'Reviews, text, and stars\n\nid, rating, text\n1, 4, {CELL}\n2, "1,5", NA\n3, +3, 007\n',
    "typed.csv": f'id, "rating", text\n1, 4, {CELL}\n2, "1,5", NA\n3, +3, 007\n',
    "joined.tsv": f"text\trating\n{CELL}\t4\n\ufefftext\trating\nNA\t1.5\n007\t3\n",
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, OBJECTS)),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
}


def read(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(name)


def values(records):
    return [(record.response, record.rating) for record in records]


def parquet_bytes(objects):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(objects), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_records(name):
    assert values(read(name, FORMS[name])) == ROWS
    assert values(read(f"{name}.gz", gzip.compress(FORMS[name].encode()))) == ROWS


def test_parquet_gives_the_same_records_numbered_by_row():
    records = read("a.parquet", parquet_bytes([{"Text": text, "rating": rating, "x": b""} for text, rating in ROWS]))
    assert values(records) == ROWS and records[2].where == "a.parquet:3"


def test_a_record_knows_the_line_it_starts_on():
    for name, lines in {"german.csv": [5, 8, 9], "lines.jsonl": [1, 3, 5], "array.json": [2, 6, 10]}.items():
        assert [record.where for record in read(name, FORMS[name])] == [f"{name}:{line}" for line in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nfine\ncafé\n".encode("cp1252"), ":3: the text is not UTF-8"),
        ("a.json", '["fine",\n"café"]'.encode("cp1252"), ":2: the text is not UTF-8"),
        ("a.json", '["fine"]'.encode("utf-16"), ":1: the text is not UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), ":1: the text holds a NUL"),
        ("a.csv", "review,stars\nfine,4\n", ":1: no header"),
        ("a.csv", 'body,type\nHi,photo\n"Well, hello",text\n,text\nBye,link\n', ":1: no header"),
        ("a.csv", 'body,type\n"Its last word is\ntext",photo\nBye,link\n', ":1: no header"),
        ("a.csv", "text,Text\na,b\n", ":1: two columns are named 'text'"),
        ("a.csv", "prompt,response,\nWell, why?,Because\n", ":2: 3 cells under 2 columns"),
        ("a.csv", 'text,rating\nfine,4\n"open,3\nnext,2\n', ":3: a quote is out of place"),
        ("a.csv", "text,rating\nfine,4\ndull,1.5\nTotal,5.5\n", ":4: this row is the sum"),
        ("a.csv", "text,rating\nfine,4\ndull,2\nAverage,3\n", ":4: this row is the sum or average"),
        ("a.tsv", 'text\trating\nok\t3\n"fine\t4\ndull\t2\n12"\t1\n', ':3: a lone " joins this row'),
        ("a.tsv", 'prompt\tresponse\nQ\t"fine\nR\t12"\n', ':2: a lone " joins this row'),
        ("a.csv", "text;rating\nfine;1.234\n", ":2: the point in the rating 1.234 is ambiguous"),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b"}\n', ":1: this is JSON"),
        ("a.txt", '[\n  {\n    "prompt": "a"}]', ":1: this is JSON"),
        ("a.txt", "text,stars\nfine,4\n", ":1: this is a table"),
        ("a.txt", "a\t1\nb\t2\nc\t3\n", ":1: this is a table"),
        ("a.csv", "text,rating\n", " holds no records"),
        ("a.csv", "", " holds no records"),
        ("a.jsonl", '"fine"\n{"text": "cut', ":2: not valid JSON"),
        ("a.jsonl", '"a",\n"b"', ":1: there is more after the JSON value"),
        ("a.jsonl", '[\n"a"\n]', ":1: this JSON spans several lines"),
        ("a.json", '["a",\n"b"', ":2: the array has no closing"),
        ("a.json", '["a"\n"b"]', ":2: a comma or ] is missing"),
        ("a.json", '["a"]\n["b"]', ":2: there is more after the array"),
        ("a.jsonl.gz", gzip.compress(b'"fine"\n', mtime=0)[:-4], " is damaged"),
        ("a.xlsx", "PK", " is not of a known type"),
    ],
)
def test_a_bad_file_is_named_with_line_and_cause(name, content, message):
    with pytest.raises(ValueError) as error:
        read(name, content)
    assert str(error.value).startswith(name + message)


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "{}\n"), ("a.jsonl", '"{}"\n'), ("a.json", '["{}"]'), ("a.csv", 'prompt\n"\n{}"\n')]
)
def test_a_record_may_reach_the_size_limit_but_not_pass_it(name, form):
    assert len(read(name, form.format("x" * 999_990))[0].prompt.strip()) == 999_990
    for size in [1_000_001, 5_000_000]:
        with pytest.raises(ValueError, match="more than 1,000,000 characters"):
            read(name, form.format("x" * size))


def test_true_and_false_are_ratings_of_1_and_0():
    assert values(read("a.csv", "text,rating\nfine,TRUE\ndull,FALSE\n")) == [("fine", 1), ("dull", 0)]


@pytest.mark.parametrize("content", ["text,rating\n,3\nfine,4\n ,2\n", "prompt,response\nQ,\nR,fine\nS, \n"])
def test_rows_with_an_empty_text_are_skipped_and_counted(content):
    with pytest.warns(UserWarning, match="2 skipped as empty, the first at line 2"):
        assert [record.response for record in read("a.csv", content)] == ["fine"]
    assert read_file("a.csv").empty == [2, 4]


def test_a_cell_that_spells_a_field_is_no_header():
    assert [r.prompt for r in read("a.csv", "prompt\ntext\nWell, prompt, then\n")] == ["text", "Well, prompt, then"]
    assert values(read("a.csv", "text,rating,kind\nquestion,4,answer\n")) == [("question", 4)]
    assert len(read("a.csv", "text\nOne\nTwo\nquestion, answer, repeat\nFour\n")) == 4
    assert len(read("a.csv", "Ticket ID,Text,Kind,Channel\n1,Slow,bug,mail\n2,How?,question,text\n")) == 2
    assert len(read("a.txt", "Question, then, is this\n[a] {b}\nAnswer\n")) == 3


def test_rows_are_found_under_a_header_with_any_name_of_a_field():
    Path("a.csv").write_text("Sums\nquestion,answer\nQ,a\n")
    assert list(tables.read_rows(Path("a.csv"))) == [(3, {"question": "Q", "answer": "a"})]


def test_json_in_a_cell_that_is_no_chat_stays_text():
    assert read("a.tsv", 'prompt\tresponse\nQ\t[{"from": "Paris"}]\n')[0].response == '[{"from": "Paris"}]'


def test_messages_as_pandas_prints_them_in_a_cell_earn_a_warning():
    with pytest.warns(UserWarning, match=r"a\.csv:2: the reply is a list of messages as Python prints it"):
        read("a.csv", "prompt\tresponse\nQ\t[{'role': 'assistant', 'content': 'a'}]\n")


def test_nesting_is_limited_to_32():
    def nested(depth):
        return '{"text": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert read("a.jsonl", nested(32))[0].response == "a"
    for depth in [33, 200_000]:
        with pytest.raises(ValueError, match=":1: the record is nested more than 32"):
            read("a.jsonl", nested(depth))


def test_any_text_survives_every_format(monkeypatch):
    monkeypatch.setattr(tables, "WINDOW", 7)  # so that the JSON window slides many times
    rng = random.Random(0)
    rows = [("".join(rng.choices('a ,;\t"\n\\[]{}é🙂\u2028', k=rng.randrange(12))), i / 4) for i in range(300)]
    rows = [row for row in rows if row[0].strip()]
    objects = [{"text": text, "rating": rating} for text, rating in rows]
    assert values(read("a.json", json.dumps(objects, indent=1))) == rows
    assert values(read("a.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in objects))) == rows
    for delimiter in ",;\t":
        csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows([("text", "rating"), *rows])
        assert values(read("a.csv", buffer.getvalue())) == rows


@pytest.mark.filterwarnings("ignore:.*skipped as empty")
@pytest.mark.parametrize("name", [*FORMS, "a.parquet"])
def test_a_mutated_file_gives_records_or_one_line_that_names_it(name):
    rng = random.Random(0)
    sample = FORMS[name].encode() if name in FORMS else parquet_bytes(OBJECTS)
    for _ in range(100):
        content, at = bytearray(sample), rng.randrange(len(sample))
        content[at : at + rng.randrange(3)] = rng.choices(b'",;\n[]{}:\\\xff\x000a', k=rng.randrange(3))
        try:
            assert read(name, content)
        except ValueError as error:
            assert str(error).startswith(name) and "\n" not in str(error)


def spellings(rows):
    """{file name: content} for the same rows in every format and compression."""
    arrow = pytest.importorskip("pyarrow")
    forms = {".jsonl": "\n".join(map(json.dumps, rows)), ".json": json.dumps(rows, indent=1, ensure_ascii=False)}
    for suffix, delimiter in {".csv": ",", ".tsv": "\t"}.items():
        cells = [[json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows]
        csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows([rows[0], *cells])
        forms[suffix] = buffer.getvalue()
    forms = {suffix: text.encode() for suffix, text in forms.items()} | {".parquet": parquet_bytes(rows)}
    packs = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    packs[".zst"] = lambda data: arrow.compress(data, "zstd", asbytes=True)
    return {f"a{suffix}{end}": pack(content) for suffix, content in forms.items() for end, pack in packs.items()}


@pytest.mark.parametrize("seed", range(3))
def test_the_same_rows_give_the_same_tokens_in_every_format_and_compression(seed):
    rng, tokenizer = random.Random(seed), ByteTokenizer()

    def text():
        return "".join(rng.sample([*rng.choices("a ,;\"'\n\\[]{}é🙂\u2028", k=9), "x", "y"], 11))

    def chat():
        return [{"role": role, "content": text()} for role in ("user", "assistant")]

    def corpus(name):
        return load_corpus(name, tokenizer).whole.tokens.tobytes()

    def records(name):
        return [(encode(r, tokenizer, 99, True, 2).rows, r.rating) for r in read_records(name)]

    def questions(name):
        return [(question.texts, question.gold) for question in read_questions(find_files(name), {})]

    for tokens, row in [
        (corpus, lambda: {"id": rng.random(), "text": text()}),
        (records, lambda: {"prompt": text(), "response": text(), "rating": rng.randrange(9) / 2}),
        (records, lambda: {"messages": chat(), "id": 7}),
        (records, lambda: {"prompt": chat()[:1], "chosen": chat()[1:], "rejected": chat()[1:]}),
        (questions, lambda: {"query": text(), "choices": [text(), text()], "gold": rng.randrange(2)}),
        (questions, lambda: {"passage": [text(), text()], "query": text(), "choices": [text(), text()], "gold": 0}),
    ]:
        found = []
        for name, content in spellings([row() for _ in range(12)]).items():
            Path(name).write_bytes(content)
            found.append(tokens(name))
        assert len(found[0]) >= 12 and found == [found[0]] * 25


@pytest.mark.parametrize("kind", ["one text", "many numbers", "a repeated text", "a repeated row"])
def test_a_small_parquet_file_that_unpacks_past_the_limit_is_refused_before_it_is_unpacked(kind, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(tables, "MAX_DOCUMENT", 4_000_000)
    cells = {"one text": ["a" * 5_000_000], "many numbers": [[0] * 600_000], "a repeated text": [["a" * 999] * 5000]}
    if kind in cells:
        parquet.write_table(
            arrow.table({"text": cells[kind] + [None] * 9 * (kind == "one text")}), "a.parquet", compression="zstd"
        )
    else:
        column = arrow.DictionaryArray.from_arrays([0] * 500, ["a" * 2_000_000])
        parquet.write_table(arrow.table({"text": column}), "a.parquet", compression="zstd", store_schema=False)
    assert Path("a.parquet").stat().st_size < 5000
    tracemalloc.start()
    with pytest.raises(ValueError, match=r"^a\.parquet:1: .*1,000,000 characters"):
        read_records("a.parquet")
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 9_000_000


def test_parquet_rows_that_repeat_one_text_count_towards_the_limit_on_packing(monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr(tables, "MAX_DOCUMENT", 4_000_000)
    column = arrow.DictionaryArray.from_arrays([0] * 5000, ["a" * 9000])
    parquet.write_table(arrow.table({"text": column}), "a.parquet", compression="zstd", store_schema=False)
    with pytest.raises(ValueError, match=r"^a\.parquet:448: .* packed 500 to 1 at most"):
        read_records("a.parquet")


def test_a_corpus_with_a_title_and_a_bad_first_row_is_refused():
    Path("a.csv").write_text("My corpus\ntext,rating\na,b,c\n" + "fine,1\n" * 99)
    with pytest.raises(ValueError, match=r"a\.csv:3: 3 cells under 2 columns"):
        load_corpus("a.csv", ByteTokenizer())


@pytest.mark.parametrize("name", ["a.jsonl.1", "a.json.txt"])
def test_json_lines_under_another_suffix_earn_a_warning_as_a_corpus(name, capsys):
    Path(name).write_text('{"text": "a"}\n' * 99)
    load_corpus(name, ByteTokenizer())
    assert "looks like JSON lines" in capsys.readouterr().err

"""The records of public benchmarks, as texts to choose between: multiple choice, last word and minimal pairs."""

import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from palm_flash.data.files import File, parts
from palm_flash.data.records import cells, columns, leftovers
from palm_flash.data.tables import FORMATS, at, field_name, head_columns, read_rows, row_files
from palm_flash.data.terminal import printable, warn

Kind = Literal["choice", "last_word", "pair", "context_choice"]
# For each kind, its fields, each with the names that it is published under.
GOLD = ("gold", "answerkey", "answer", "label")
FIELDS: dict[Kind, list[tuple[str, ...]]] = {
    "choice": [("query", "question", "ctx", "prompt", "goal", "context"), ("choices", "endings", "options"), GOLD],
    "last_word": [("context",), ("continuation",)],
    "pair": [("sentence_good",), ("sentence_bad",)],
    "context_choice": [("context_options",), ("continuation",), GOLD],
}
NAMES = [name for fields in FIELDS.values() for names in fields for name in names]
BESIDE = ("instruction", "passage", "article", "context", "ctx", "input")  # go before a query
TELLING = ("choices", "endings", "sol1", "continuation", "sentence_good", "sentence_bad")  # found in no corpus


@dataclass(frozen=True)
class Question:
    where: str  # "file:line"
    kind: Kind
    context: str  # for a choice of contexts, the continuation that they share
    choices: list[str]  # for a last word, that word alone
    gold: int
    row: dict[str, Any]

    @property
    def texts(self) -> list[tuple[str, str]]:
        """(context, continuation) for each choice. The continuation is what is scored."""
        if self.kind == "context_choice":
            return [(choice, self.context) for choice in self.choices]
        return [(self.context, choice) for choice in self.choices]


def parse_columns(words: tuple[str, ...]) -> dict[str, str]:
    """FIELD=COLUMN words as {column: field}."""
    return columns.parse_columns(words, {name: (name,) for name in (*NAMES, *BESIDE)})


def holds_questions(files: list[File], chosen: Mapping[str, str]) -> bool:
    """Whether the first table has the fields of a benchmark."""
    names = next((head_columns(part, NAMES) for part in parts(files) if part.suffix in FORMATS), [])
    is_choice = all(set(field) & set(names) for field in FIELDS["choice"])
    is_choice = is_choice or {"question", "a", "b", "answer"} <= set(names)
    return bool(chosen) or is_choice or any(name in names for name in TELLING)


def read_questions(files: list[File], chosen: Mapping[str, str], last_word_of: str | None = None) -> list[Question]:
    """All of one kind. With `last_word_of`, each is the last word of that column."""
    questions: list[Question] = []
    unused: set[str] = set()
    warned: set[str] = set()
    beside = [*BESIDE, *(name for name, field in chosen.items() if field == "passage")]
    for part in row_files(files):
        for line, given in read_rows(part, [*NAMES, *chosen, field_name(last_word_of or "context")]):
            with at(where := f"{part.name}:{line}"):
                if not isinstance(given, dict):
                    raise ValueError(f"found {reprlib.repr(given)}; give an object with named fields")
                row = {field_name(name): value for name, value in given.items() if value is not None}
                rest = _renamed(dict(row), chosen, last_word_of)
                kind = questions[0].kind if questions else _kind(rest)
                questions.append(Question(where, kind, *_take_question(kind, rest, beside), row))
            unused.update(rest)
            for name in rest.keys() - warned:
                if leftovers.is_long_and_lost(f"{questions[-1].context} {' '.join(questions[-1].choices)}", rest[name]):
                    warned.add(name)
                    otherwise = f"put it before the question with {columns.flag('passage', name)}"
                    warn(leftovers.long_text_warning(where, name, otherwise))
    if not questions:
        raise ValueError("the data holds no records; give a file with at least one")
    if unused:
        print(printable(f"columns that the model is not given: {', '.join(sorted(unused))}"), file=sys.stderr)
    return questions


def _renamed(row: dict[str, Any], chosen: Mapping[str, str], last_word_of: str | None) -> dict[str, Any]:
    """The row under our names for its fields. There may be several passages, so those keep their own."""
    named = {name if f == "passage" else f: _take(row, (name,)) for name, f in chosen.items() if f != "unused"}
    row = {name: value for name, value in row.items() if name not in chosen} | named
    if "sol1" in row and "choices" not in row:  # as PIQA is published
        row["choices"] = [row.pop("sol1"), _take(row, ("sol2",))]
    if "choices" not in row and (letters := cells.lettered(row)):
        row["choices"] = [row.pop(name) for name in letters]
    if last_word_of is not None:
        row["context"], _, row["continuation"] = _text(_take(row, (field_name(last_word_of),))).rpartition(" ")
    return row


def _kind(row: dict[str, Any]) -> Kind:
    """The kind that lacks the fewest fields."""
    return max(FIELDS, key=lambda kind: sum(any(n in row for n in names) for names in FIELDS[kind]) / len(FIELDS[kind]))


def _take_question(kind: Kind, row: dict[str, Any], beside: list[str]) -> tuple[str, list[str], int]:
    """The context, the choices and the right one. What they are made of is taken out of `row`."""
    first, second, *gold = (_take(row, names) for names in FIELDS[kind])
    passages = {name: cells.unpacked(row.pop(name)) for name in beside if name in row}

    def after_passages(context: str) -> str:
        """The text that stands beside a question goes before it, a line each, unless the question already holds it."""
        lines = [cells.passage(name, value) for name, value in passages.items() if leftovers.lacks(context, value)]
        return "\n".join(filter(None, [*lines, context]))

    if kind == "pair":
        return after_passages(""), [_text(first), _text(second)], 0
    if kind == "last_word":
        return after_passages(_text(first)), [_text(second)], 0
    choices, labels = cells.choice_list(second if kind == "choice" else first), None
    if isinstance(choices, dict):  # as ARC is published
        labels, choices = choices.get("label"), choices.get("text")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError(f"the choices are {reprlib.repr(choices)}; give a list of two or more texts")
    choices = list(map(_text, choices))
    index = cells.answer_index(gold[0], choices, labels)
    if kind == "context_choice":
        return _text(second), list(map(after_passages, choices)), index
    return after_passages(cells.text(first)), choices, index


def _take(row: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first of `names` that is filled. In a table, an empty cell is how a value is missing."""
    if not (present := [name for name in names if name in row]):
        raise ValueError(f"there is no {names[0]!r} among {', '.join(row)}; add it, or name its column with --columns")
    return row.pop(next((name for name in present if row[name] != ""), present[0]))


def _text(value: Any) -> str:
    if not cells.text(value):
        raise ValueError("found an empty text; mend or remove the record")
    return value

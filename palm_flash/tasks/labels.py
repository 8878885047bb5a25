"""The file in which `label` keeps a person's choices. Each is on the disk before the next question is asked.

A tie is no pair to learn from, so ties are kept beside that file, in FILE.ties, and are not asked again either.
"""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from palm_flash.data.records import Record
from palm_flash.data.terminal import warn

START = b'{"prompt": '  # of every line that is written here


class Labels:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() != ".jsonl":
            raise ValueError(f"--out {path}: the pairs are written as JSON lines, so give a name that ends in .jsonl")
        self.pairs, self.ties = path, path.with_name(f"{path.name}.ties")
        self.answered = Counter(_prompts_in(self.pairs, "chosen") + _prompts_in(self.ties, "responses"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()  # a file that cannot be written is found out before the first answer

    def unanswered(self, records: list[Record]) -> list[Record]:
        """A prompt that stands twice is asked twice."""
        seen, waiting = Counter[str](), []
        for record in records:
            seen[key := json.dumps(_prompt(record))] += 1
            if seen[key] > self.answered[key]:
                waiting.append(record)
        return waiting

    def add_pair(self, record: Record, chosen: str, rejected: str, writer: str | None = None) -> None:
        """`writer` names the model whose response was chosen."""
        chosen, rejected = (text.removeprefix(" " * record.is_chat) for text in (chosen, rejected))
        line = {"prompt": _prompt(record), "chosen": chosen, "rejected": rejected}
        _append(self.pairs, line | ({"model": writer} if writer else {}))

    def add_tie(self, record: Record, responses: list[str]) -> None:
        _append(self.ties, {"prompt": _prompt(record), "responses": responses})


def _prompt(record: Record) -> str | list[dict[str, str]]:
    if not record.is_chat:
        return record.question[0].content
    return [{"role": message.role, "content": message.content} for message in record.question]


def _append(path: Path, line: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(json.dumps(line, ensure_ascii=False).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _prompts_in(path: Path, column: str) -> list[str]:
    """The prompt of each line, as JSON. Afterwards the file ends with a whole line, so that more can follow."""
    lines, prompts = (path.read_bytes() if path.exists() else b"").split(b"\n"), []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                row = json.loads(line)
                prompts.append(json.dumps(row.get("prompt") if row[column] is not None else None))
        except (ValueError, KeyError, TypeError):
            if number < len(lines) or line.endswith(b"}") or not START.startswith(line[: len(START)]):
                raise ValueError(f"{path}:{number} is not a pair; give --out a new file, or one of pairs") from None
            warn(f"the last line of {path} was cut short, so its prompt is asked again")
            os.truncate(path, path.stat().st_size - len(line))
            return prompts
    if lines[-1]:
        with path.open("ab") as file:
            file.write(b"\n")
    return prompts

"""The eval command."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from palm_flash.cli.flags import parse
from palm_flash.cli.model_flags import ModelFlags
from palm_flash.data.corpus import locate, read_corpus
from palm_flash.data.corpus.documents import Reading, unescaped
from palm_flash.data.files import File
from palm_flash.data.questions import holds_questions, parse_columns, read_questions
from palm_flash.data.tables import field_name
from palm_flash.data.terminal import warn
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.layers.config import check_range
from palm_flash.palm import PaLM
from palm_flash.tasks.evaluate import answer, summary
from palm_flash.tasks.pretrain.batches import bits_per_byte
from palm_flash.training.machine import check_batch_fits

MAX_LENGTH = 2**21  # attention over more takes days


@dataclass(frozen=True, kw_only=True)
class Evaluate(ModelFlags):
    """Measure bits per byte on text, or accuracy on multiple-choice, last-word or minimal-pair records."""

    data: str | tuple[str, ...]
    """Files, folders, globs or URLs. Whether they hold text or a benchmark's records is detected from their fields."""
    seq_len: int | None = None
    """The context window in tokens. Unset: the length that the model was trained at, else 1024."""
    stride: int | None = None
    """Tokens between the starts of overlapping windows. Lower is slower, and gives more context. Unset: --seq-len."""
    batch_size: int = 8
    """Sequences in one forward pass."""
    split: Literal["whole", "train", "valid", "test"] = "whole"
    """Score the whole text, or only one of the splits that pretrain makes of it."""
    reading: Reading = Reading()  # noqa: RUF009 - it is frozen
    columns: tuple[str, ...] = ()
    """Map a benchmark's columns to the expected fields, as FIELD=COLUMN. For example: query=stem gold=solution."""
    delimiter: str = " "
    """Text that is put between a record's context and each answer, such as '\\nAnswer: '. By default, one space."""
    default_context: str = ""
    """Text to put before records that have no context, such as '.' for BLiMP's pairs. Unset: the end token."""
    last_word: bool = False
    """Score the last word of each row's text, as in LAMBADA."""
    by: str | None = None
    """Also give the accuracy for each value of this column, such as BLiMP's UID."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size", 1, 2**24, whole=True)
        check_range(self, "seq_len stride", 1, whole=True)
        if (self.seq_len or 0) > MAX_LENGTH:
            raise ValueError(f"--seq-len {self.seq_len} is over the limit of {MAX_LENGTH:,} tokens; lower it")
        parse_columns(self.columns)
        if self.default_context and not unescaped(self.default_context).strip():
            raise ValueError("--default-context is only white space; to put that before each answer, use --delimiter")


def run_eval(args: list[str]) -> None:
    flags = parse(Evaluate, args, "eval")
    name, files = locate(flags.data)
    palm, tokenizer, autocast = flags.load()
    if not palm.config.causal:
        raise ValueError(f"{flags.model} is not causal, so it sees the tokens it would be scored on")
    trained = palm.metadata.get("trained_length")
    length = flags.seq_len or trained or 1024
    check_batch_fits(palm.config, palm.token_emb.weight.device, 1, length, "lower --seq-len", training=False)
    if trained and length > trained:
        warn(f"--seq-len {length} is past the {trained} tokens that the model was trained at; expect worse scores")
    if (flags.stride or 0) > length:
        raise ValueError(f"--stride {flags.stride} would skip text between windows of {length} tokens; lower it")
    columns = parse_columns(flags.columns)
    if flags.last_word or (not flags.reading.raw and holds_questions(files, columns)):
        figures = _accuracy(flags, files, columns, palm, tokenizer, length)  # in fp32, since rounding decides near ties
    else:
        with autocast:
            figures = _bits(flags, name, files, palm, tokenizer, length)
    print(json.dumps({"data": name, "seq_len": length, **figures}))


def _accuracy(
    flags: Evaluate, files: list[File], columns: dict[str, str], palm: PaLM, tokenizer: Tokenizer, length: int
) -> dict[str, Any]:
    if flags.split != "whole" or flags.reading.separator or flags.stride:
        raise ValueError("--split, --separator and --stride are for text, and this data holds a benchmark's records")
    questions = read_questions(files, columns, flags.reading.text_column if flags.last_word else None)
    by = flags.by and field_name(flags.by)
    if lacking := [question.where for question in questions if by is not None and by not in question.row]:
        raise ValueError(f"{lacking[0]}: there is no {flags.by!r}; give --by a column that every record has")
    if context := unescaped(flags.default_context):
        questions = [given if given.context.strip() else replace(given, context=context) for given in questions]
    answers = answer(palm, tokenizer, questions, length, flags.batch_size, unescaped(flags.delimiter))
    return summary(questions, answers, by)


def _bits(
    flags: Evaluate, name: str, files: list[File], palm: PaLM, tokenizer: Tokenizer, length: int
) -> dict[str, Any]:
    if flags.by or flags.delimiter != " ":
        raise ValueError("--by and --delimiter are for a benchmark's records; name their fields with --columns")
    if flags.default_context:
        warn("--default-context is not used: this data is a text, and not a benchmark's records")
    is_split = flags.split != "whole"  # a boundary between splits may fall inside a word, and change its tokens
    text = getattr(read_corpus(name, files, tokenizer, flags.reading, held_out=is_split), flags.split)
    if not text.num_bytes:
        raise ValueError(f"--split {flags.split} holds no text; give more text, or use --split whole")
    length = min(length, len(text.tokens))  # the rest would be padding
    stride = min(flags.stride or length, length)
    rows = min(flags.batch_size, 1 - (length - len(text.tokens)) // stride)
    device = palm.token_emb.weight.device
    check_batch_fits(palm.config, device, rows, length, "lower --batch-size or --seq-len", training=False)
    bits = bits_per_byte(palm, text, length, rows, tokenizer.eos_token, stride=stride)
    return ({"stride": flags.stride} if flags.stride else {}) | {"bytes": text.num_bytes, "bpb": bits}

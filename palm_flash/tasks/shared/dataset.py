"""From files of records to the examples that a tuning command trains and validates on."""

import hashlib
import io
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import partial

from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.data import chat, records, v1
from palm_flash.data.examples import Example, encode_batch, encode_prompt
from palm_flash.data.files import Source, arguments, short_name
from palm_flash.data.order import Mix
from palm_flash.data.records import Record, RecordFile
from palm_flash.data.records.holdout import Splits, hold_out_each
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.palm import PaLM
from palm_flash.runs.folder import stored_progress
from palm_flash.tasks.shared.tuning import TuneConfig, check_can_stop, check_uses_template, fingerprint, say
from palm_flash.waiting import waiting_for

Encoder = Callable[[list[Record], Tokenizer, int, int], list[list[Example]]]  # given seq_len and the chat layout
BATCH_RECORDS = 1024  # encoded in one call, which holds about 100 bytes for each token


@dataclass(frozen=True)
class Dataset:
    name: str
    train: list[Example]
    valid: list[Example]
    counts: dict[str, int]
    sha256: str = ""  # of the examples and of the model that they tune
    sources: Sequence["Dataset"] = ()  # under --mix, the parts that `train` and `valid` are joined from


def load_prompts(path: Source, palm: PaLM, config: TuneConfig) -> Dataset:
    """A file as the prompts of rollouts. Each example's record keeps its row, for reward functions."""

    def as_prompt(record: Record) -> Record:
        question = record.question
        return Record(
            record.where, chat.as_text(question, as_prompt=True), context=question * record.is_chat, row=record.row
        )

    def encoded(batch: list[Record], tokenizer: Tokenizer, seq_len: int, layout: int) -> list[list[Example]]:
        return [[encode_prompt(record, tokenizer, seq_len, layout)] for record in batch]

    check_can_stop(palm, config)
    without = ("response", "chosen", "rejected")
    return load_dataset(path, palm, config, as_prompt, encoded=encoded, without=without, replies=False)


def load_dataset(
    path: Source | RecordFile, palm: Pretrained, config: TuneConfig, shaped: Callable[[Record], Record | None],
    predicted: bool = True, *, encoded: Encoder | None = None, without: Collection[str] = (),
    replies: bool = True, valid: RecordFile | None = None,
) -> Dataset:  # fmt: skip
    """Read, split and encode a file. `shaped` gives a record as the task takes it, or None to leave it out, or raises.

    `encoded` may make several examples of a record, where the default makes one. The task ignores the fields `without`.
    Records that are in memory come as a `RecordFile`, with their held-out ones as `valid`.
    """
    if not path:
        raise ValueError("give the file of records to train on: --data, or for ppo and grpo --prompts")
    layout = chat.layout_of(palm.metadata) if config.chat_layout is None else config.chat_layout
    reader, mix = v1 if layout == v1.LAYOUT else records, getattr(config, "mix", ())
    loader = _Loader(palm, config, layout, shaped, encoded or partial(_sides, predicted), without, replies)
    if config.valid and not valid:
        valid = reader.read_file(config.valid, config.columns, replies)
    if isinstance(path, RecordFile):
        return loader.load([path], valid)[0]
    if not mix:
        (dataset,) = loader.load([reader.read_file(path, config.columns, replies)], valid)
        dataset = replace(dataset, name=short_name(path))
        return _with_stored_hash(dataset, path, loader) if reader is records else dataset
    parts = loader.load(records.read_sources(arguments(path), config.columns), valid)
    if len({len(part.train[0].responses) for part in parts}) > 1:
        raise ValueError("only some of the sources hold pairs; give --mix either pairs or ratings")
    held = parts[:1] if valid else parts  # all share the one --valid
    counts = {name: sum(part.counts[name] for part in parts) for name in parts[0].counts}
    counts["valid_records"] = sum(part.counts["valid_records"] for part in held)
    train, held_out = [e for part in parts for e in part.train], [e for part in held for e in part.valid]
    return Dataset(short_name(path), train, held_out, counts, Mix(path, mix).sha256([p.sha256 for p in parts]), parts)


def _with_stored_hash(dataset: Dataset, path: Source, loader: "_Loader") -> Dataset:
    """Format version 2 read less of some records. If that gives a resumed run's hash, its data has not changed."""
    config, out = loader.config, loader.config.train.resumed
    stored = stored_progress(out)["data_hash"] if out else None
    if stored in (None, dataset.sha256):
        return dataset
    read = partial(records.read_file_as_version_2, columns=config.columns, replies=loader.replies)
    with suppress(ValueError), redirect_stderr(io.StringIO()):
        if loader.load([read(path)], read(config.valid) if config.valid else None)[0].sha256 == stored:
            dataset = replace(dataset, sha256=stored)
    if dataset.sha256 == stored:
        say(f"warning: {dataset.name} is now read more completely than when {out} began; the run goes on with that")
    return dataset


@dataclass
class _Loader:
    """Turns each source's records into a `Dataset`, and says what became of them."""

    palm: Pretrained
    config: TuneConfig
    layout: int
    shaped: Callable[[Record], Record | None]
    encoded: Encoder
    without: Collection[str]
    replies: bool

    def load(self, files: list[RecordFile], valid: RecordFile | None) -> list[Dataset]:
        config, kept = self.config, [self._records(file) for file in files]
        if valid is None:  # version 1 grouped dialogues by their first question, however common it was
            splits = hold_out_each(kept, config.valid_share, config.train.seed, self.layout != v1.LAYOUT)
        else:
            held = self._records(valid)
            splits = [(train, held) for train in kept]
        return [self._dataset(file, valid, each) for file, each in zip(files, splits)]

    def _dataset(self, file: RecordFile, valid: RecordFile | None, splits: Splits) -> Dataset:
        config = self.config
        unlearned = len(file.records) + (len(valid.records) if valid else 0) - sum(map(len, splits))
        if valid and (splits[0][0].rejected is None) != (splits[1][0].rejected is None):
            raise ValueError(f"only one of {file.path} and {valid.path} holds pairs; use pairs in both or in neither")
        check_uses_template(self.palm.tokenizer, file.records)
        names = file.path, valid.path if valid else f"the held-out part of {file.path}"
        groups = [self._examples(split, name) for split, name in zip(splits, names)]

        counts = {"train_records": len(groups[0]), "valid_records": len(groups[1])}
        counts["truncated"] = sum(any(e.truncated for e in examples) for examples in groups[0] + groups[1])
        counts["dropped"], counts["unlearned"] = sum(map(len, splits)) - sum(map(len, groups)), unlearned
        text = "{train_records} records to train on, {valid_records} held out; {truncated} truncated to {length} tokens"
        text += ", {dropped} dropped as pairs with identical sides" * (splits[0][0].rejected is not None)
        text += ", {unlearned} not learned for a false label or a weight of 0" * (unlearned > 0)
        say(f"{file.path}: {text.format(length=config.seq_len, **counts)}")
        if self.layout == 1 and any(record.is_chat for record in splits[0]):
            say(
                "The model keeps chat layout 1, where only the last message has an end token; "
                "sft --chat-layout 2 changes it"
            )
        train, held = ([example for examples in group for example in examples] for group in groups)
        return Dataset(file.path, train, held, counts, self._hash(train, held))

    def _records(self, file: RecordFile) -> list[Record]:
        say(file.describe(self.without, "unused" if self.replies else "for reward functions"))
        if not (kept := [record for record in map(self.shaped, file.records) if record is not None]):
            raise ValueError(f"every reply in {file.path} has a false label or a weight of 0, so none can be learned")
        return kept

    def _examples(self, split: list[Record], name: str) -> list[list[Example]]:
        """Those of each record that gives any."""
        tokenizer, length = self.palm.tokenizer, self.config.seq_len
        assert tokenizer is not None and length is not None
        batches = (split[start : start + BATCH_RECORDS] for start in range(0, len(split), BATCH_RECORDS))
        with waiting_for(f"{name} to be tokenized"):
            kept = [
                group for batch in batches for group in self.encoded(batch, tokenizer, length, self.layout) if group
            ]
        if not kept:
            raise ValueError(
                f"in every pair of {name} the two sides are the same within {length} tokens; "
                "check the file, or raise --seq-len"
            )
        return kept

    @waiting_for("the model and the data to be hashed, which a resume checks")
    def _hash(self, *splits: list[Example]) -> str:
        digest = hashlib.sha256(b"" if self.config.train.dry_run else fingerprint(self.palm).encode())
        for examples in splits:
            digest.update(json.dumps([(e.prompt, e.responses, e.record.rating) for e in examples]).encode())
            if self.layout != v1.LAYOUT:
                more = [e.learned if self.replies else e.record.row for e in examples]
                digest.update(json.dumps(more, default=str).encode())
        return digest.hexdigest()


def _sides(
    predicted: bool, batch: list[Record], tokenizer: Tokenizer, seq_len: int, layout: int
) -> list[list[Example]]:
    """Each record's one example, unless it is a pair whose sides are the same."""
    examples = encode_batch(batch, tokenizer, seq_len, predicted, layout)
    return [[] if len(e.responses) == 2 and e.responses[0] == e.responses[1] else [e] for e in examples]

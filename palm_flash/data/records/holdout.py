"""Holding records out by prompt, so that the model is never tested on a question that it was trained on."""

import random
from collections import Counter

from palm_flash.data.chat import HEADS
from palm_flash.data.records.shapes import Record

MIN_GREETINGS = 5

Splits = tuple[list[Record], list[Record]]  # (train, valid)


def hold_out(records: list[Record], fraction: float, seed: int) -> Splits:
    """(train, valid), with about `fraction` of the records in valid and no prompt on both sides."""
    return hold_out_each([records], fraction, seed)[0]


def hold_out_each(
    sources: list[list[Record]], fraction: float, seed: int, splits_greetings: bool = True
) -> list[Splits]:
    """Each source's splits. A prompt that one source holds out is held out in all, or it would be trained on."""
    topics = [_topics(records, fraction) if splits_greetings else list(map(opening, records)) for records in sources]
    held = set().union(*(_held_topics(each, fraction, seed) for each in topics))
    splits = [_split(records, each, held) for records, each in zip(sources, topics)]
    if spent := [valid[0].where for train, valid in splits if not train]:
        raise ValueError(f"{spent[0]}: every prompt of this source is held out by another; use --valid")
    return splits


def _topics(records: list[Record], fraction: float) -> list[str]:
    """Dialogues are grouped by their first message, or by their whole prompt if that is very common, such as "Hi"."""
    topics = list(map(opening, records))
    sizes, common = Counter(topics), min(max(2 * (fraction * len(records)), MIN_GREETINGS), len(records))
    return [(r.prompt or topic) if sizes[topic] >= common else topic for r, topic in zip(records, topics)]


def _held_topics(topics: list[str], fraction: float, seed: int) -> set[str]:
    if not 0 < fraction < 1:
        raise ValueError(f"the fraction to hold out is {fraction}; give one between 0 and 1")
    sizes, wanted = Counter(topics), fraction * len(topics)
    if len(sizes) < 2:
        raise ValueError(
            f"holding out needs 2 different prompts and the data has {len(sizes)}; add more or use --valid"
        )
    order = sorted(sizes)
    random.Random(seed).shuffle(order)
    held: set[str] = set()
    for topic in order:
        if sizes[topic] < 2 * wanted and len(held) < len(sizes) - 1:  # taking it comes closer to the fraction
            held.add(topic)
            wanted -= sizes[topic]
    return held or {min(order, key=sizes.__getitem__)}


def _split(records: list[Record], topics: list[str], held: set[str]) -> Splits:
    train = [record for record, topic in zip(records, topics) if topic not in held]
    return train, [record for record, topic in zip(records, topics) if topic in held]


def opening(record: Record) -> str:
    text = record.prompt or record.response or ""
    if HEADS["user"] in text:
        text = text.partition(HEADS["user"])[2].partition(HEADS["assistant"])[0]
    return text.strip()

"""Holding records out by prompt, so that the model is never tested on a question that it was trained on."""

import random
from collections import Counter

from palm_flash.data.chat import HEADS
from palm_flash.data.records.shapes import Record

MIN_GREETINGS = 5


def hold_out(records: list[Record], fraction: float, seed: int) -> tuple[list[Record], list[Record]]:
    """(train, valid), with about `fraction` of the records in valid and no prompt on both sides.

    Dialogues with the same first message stay in the same split. If that message is very common, such as "Hi", they
    are grouped by their whole prompt instead.
    """
    topics = list(map(opening, records))
    sizes, common = Counter(topics), min(max(2 * (fraction * len(records)), MIN_GREETINGS), len(records))
    topics = [(r.prompt or topic) if sizes[topic] >= common else topic for r, topic in zip(records, topics)]
    return by_topic(records, topics, fraction, seed)


def by_topic(records: list[Record], topics: list[str], fraction: float, seed: int) -> tuple[list[Record], list[Record]]:
    if not 0 < fraction < 1:
        raise ValueError(f"the fraction to hold out is {fraction}; give one between 0 and 1")
    sizes, wanted = Counter(topics), fraction * len(records)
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
    held = held or {min(order, key=sizes.__getitem__)}
    train = [record for record, topic in zip(records, topics) if topic not in held]
    return train, [record for record, topic in zip(records, topics) if topic in held]


def opening(record: Record) -> str:
    text = record.prompt or record.response or ""
    if HEADS["user"] in text:
        text = text.partition(HEADS["user"])[2].partition(HEADS["assistant"])[0]
    return text.strip()

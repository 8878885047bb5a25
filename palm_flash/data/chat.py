"""Conversations, and the one way that they become tokens: for training, scoring, rollouts, chat and the export.

Turns are headed as in Bai et al. 2022, "Training a Helpful and Harmless Assistant with RLHF". There are two layouts:

    1   \\n\\nHuman: Hi\\n\\nAssistant: Hello\\n\\nHuman: Bye\\n\\nAssistant: Bye<end>
    2   \\n\\nHuman: Hi<end>\\n\\nAssistant: Hello<end>\\n\\nHuman: Bye<end>\\n\\nAssistant: Bye<end>

No text encodes to the end token, so in layout 2 a role's name inside a message cannot pass for a new turn.
A public model may bring a chat template of its own. Its tokenizer carries that, and it takes the layout's place.
"""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from palm_flash.data.template import render
from palm_flash.data.tokenizer import SubwordTokenizer, Tokenizer

LAYOUT = 2  # of new models
HEADS = {"system": "\n\nSystem:", "user": "\n\nHuman:", "assistant": "\n\nAssistant:"}

# A message as OpenAI, ShareGPT and Axolotl spell it. Both our reader and the exported template go by these.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "text")
WEIGHT_KEYS = (
    "weight",
    "loss_weight",
    "loss_scale",
    "train",
    "training",
    "trainable",
    "loss",
)  # 0 or false: not learned

# The layouts of the templates that format version 2 exported, by the start of their SHA-256.
EARLIER_TEMPLATES = {"09036cb33715bb90": 1, "d9997ed2d7e8a8eb": 2}
BOS = "{{- bos_token }}"  # starts our template, for a model that expects that token
PLACEHOLDER = "palm7flash7reply"  # a word that no template treats specially, and no text holds


@dataclass(frozen=True)
class Message:
    role: str  # "system", "user", "assistant", or "text": plain text, which goes on from whatever is before it
    content: str
    learned: bool = False


Messages = Sequence[Message]
Encoded = tuple[list[int], list[bool]]  # token ids, and whether each is learned


def layout_of(metadata: Mapping[str, Any]) -> int:
    """The layout of a model, from its `metadata`. Format version 1 stored none, and had only the first."""
    layout = metadata.get("chat", 1)
    if layout not in (1, 2):
        raise ValueError(f"the model has the chat layout {layout!r}; upgrade palm-flash to use it")
    return layout


def encode(messages: Messages, tokenizer: Tokenizer, layout: int = LAYOUT, as_prompt: bool = False) -> Encoded:
    """Token ids, and whether each is learned: those of a learned message's content, and the end token after it.

    `as_prompt` leaves the text open for the model to go on: after the assistant's head, or in its unfinished message.
    """
    return next(encode_batch([messages], tokenizer, layout, as_prompt))


def encode_batch(
    chats: Sequence[Messages], tokenizer: Tokenizer, layout: int = LAYOUT, as_prompt: bool = False
) -> Iterator[Encoded]:
    """`encode` for each chat. Their texts go to the tokenizer in one call, which it spreads over all cores."""
    templated = isinstance(tokenizer, SubwordTokenizer) and "chat_template" in tokenizer.config
    pieces = [[] if templated and _has_roles(each) else list(_pieces(each, layout, as_prompt)) for each in chats]
    texts = list({text for each in pieces for text, _ in each if text})
    alone = dict(zip(texts, tokenizer.encode_batch(texts)))
    for messages, each in zip(chats, pieces):
        if isinstance(tokenizer, SubwordTokenizer) and not each:
            yield _by_template(messages, tokenizer, as_prompt)
            continue
        ids: list[int] = []
        marks: list[bool] = []
        for text, learned in each:
            if text != "":
                new = [tokenizer.eos_token] if text is None else _encode_after(ids[-1:], text, alone[text], tokenizer)
                ids += new
                marks += [learned] * len(new)
        yield [*tokenizer.start, *ids], [False] * len(tokenizer.start) + marks


def _pieces(messages: Messages, layout: int, as_prompt: bool) -> Iterator[tuple[str | None, bool]]:
    """The texts of a chat in our own layouts, with None for an end token, and whether each is learned."""
    pending = ""  # text that is not learned is one piece, up to the next end token or learned text
    for message, following in zip(messages, [*messages[1:], None]):
        head, body = ("", message.content) if message.role == "text" else (HEADS[message.role], f" {message.content}")
        if layout == 2 and message.role == "assistant" and message.content.startswith(" "):
            body = message.content  # a server returns a reply with its first space, and clients send that back
        pending += head
        learned = message.learned and not as_prompt
        if learned:
            yield from ((pending, False), (body, True))
            pending = ""
        else:
            pending += body
        if following is not None:
            ends = layout == 2 and following.role != "text"
        elif message.role in ("assistant", "text"):
            ends = not as_prompt
        else:
            ends = layout == 2
        if ends:
            yield from ((pending, False), (None, learned))
            pending = ""
    yield pending + _opening(messages) * as_prompt, False


def _by_template(messages: Messages, tokenizer: SubwordTokenizer, as_prompt: bool) -> Encoded:
    """A reply is learned from where it begins, up to and with its stop token."""
    text = _rendered(messages, tokenizer, as_prompt)
    (ids, spans), stops = tokenizer.encode_spelled(text), tokenizer.stop_tokens
    marks = [False] * len(ids)
    for turn, message in enumerate(messages):
        if message.learned and not as_prompt:
            begin = _reply_start(messages, turn, text, tokenizer)
            end = len(_rendered(messages[: turn + 1], tokenizer) if messages[turn + 1 :] else text)
            if "".join(tokenizer.escaped(message.content).split()) not in "".join(text.split()):
                cause = "the model's chat template leaves out or rewrites part of a reply, such as its reasoning"
                warnings.warn(f"{cause}, so that part is not learned; inspect shows what is", stacklevel=1)
            for place in (i for i, span in enumerate(spans) if span[1] > begin and span[0] < end):
                marks[place] = True
                if ids[place] in stops:
                    break
    return ids, marks


def _rendered(messages: Messages, tokenizer: SubwordTokenizer, as_prompt: bool = False) -> str:
    """The template's text. A prompt that ends inside the assistant's message is cut off there."""
    turns: list[tuple[str, str]] = []
    for message in messages:
        role, before = turns.pop() if turns and message.role == "text" else (message.role, "")
        turns.append((role, before + message.content))
    if as_prompt and turns[-1][0] == "assistant":
        return _rendered([*messages, Message("text", PLACEHOLDER)], tokenizer).partition(PLACEHOLDER)[0]
    return render(tokenizer.config, [(role, tokenizer.escaped(content)) for role, content in turns], as_prompt)


def _reply_start(messages: Messages, turn: int, text: str, tokenizer: SubwordTokenizer) -> int:
    """Where the prompt for a reply ends in `text`.

    Some templates write a turn in another way once more follows it. There, a placeholder shows the reply's place.
    """
    is_asked = turn > 0 and messages[turn - 1].role in ("system", "user")
    if is_asked and text.startswith(prompt := _rendered(messages[:turn], tokenizer, as_prompt=True)):
        return len(prompt)
    trial = [*messages[:turn], replace(messages[turn], content=PLACEHOLDER), *messages[turn + 1 :]]
    before, found, _ = _rendered(trial, tokenizer).partition(PLACEHOLDER)
    if not (found and text.startswith(before)):
        raise ValueError(
            f"the model's chat template moves or drops the reply {messages[turn].content!r:.60}; remove it"
        )
    return len(before)


def prompt_ids(messages: Messages, tokenizer: Tokenizer, layout: int = LAYOUT) -> list[int]:
    return encode(messages, tokenizer, layout, as_prompt=True)[0]


def as_text(messages: Messages, as_prompt: bool = False) -> str:
    """What `encode` gives, as text and without the end tokens."""
    text = "".join(m.content if m.role == "text" else f"{HEADS[m.role]} {m.content}" for m in messages)
    return text + _opening(messages) * as_prompt


def parse(text: str, as_prompt: bool = False) -> list[Message] | None:
    """The messages of a transcript such as hh-rlhf's, which `as_text` gives back exactly. None for any other text."""
    roles = {head: role for role, head in HEADS.items()}
    asks = as_prompt and text.endswith(HEADS["assistant"])
    before, *parts = re.split(f"({'|'.join(roles)}) ", text.removesuffix(HEADS["assistant"]) if asks else text)
    messages = [Message(roles[head], body, roles[head] == "assistant") for head, body in zip(parts[::2], parts[1::2])]
    return messages if messages and not before and as_text(messages, as_prompt) == text else None


def template(layout: int = LAYOUT) -> str:
    """`encode` as a Jinja chat template. Its `generation` block marks what is learned, for `transformers` and TRL."""
    space, end, reply_end = "('' if turn.text.startswith(' ') else ' ')", "eos_token", "eos_token"
    if layout == 1:
        space, end, reply_end = "' '", "''", "(eos_token if loop.last and not add_generation_prompt else '')"
    reply, assistant = f"{{{{- {space} + turn.text + {reply_end} }}}}", json.dumps(HEADS["assistant"])
    heads = json.dumps({name: HEADS[role] for name, role in ROLES.items()})

    def first(keys: Sequence[str], target: str) -> str:
        """Set `target` to the value of the first of `keys` that the message fills, in any letter case."""
        return (
            "{%- for name in " + json.dumps(keys[::-1]) + " %}{%- for key in message %}"
            "{%- if key | trim | lower == name and message[key] is not none %}"
            "{%- set " + target + " = message[key] %}{%- endif %}{%- endfor %}{%- endfor %}"
        )

    lines = (
        "{%- set heads = " + heads + " %}",
        "{%- for message in messages %}",
        "{%- set turn = namespace(role='', content='', weight=1, text='') %}",
        first(ROLE_KEYS, "turn.role"),
        first(CONTENT_KEYS, "turn.content"),
        first(WEIGHT_KEYS, "turn.weight"),
        "{%- set first = turn.content[0] %}",  # unless content is indexed, llama.cpp joins its parts with newlines
        "{%- for part in ([turn.content] if turn.content is string else turn.content) %}",
        "{%- set text = part if part is string else part['text'] or part['value'] or part['content'] or '' %}",
        "{%- set turn.text = turn.text + text %}",
        "{%- endfor %}",
        "{%- set role = turn.role | trim | lower %}",
        "{%- if role not in heads %}{{- raise_exception('The roles are system, user and assistant') }}{%- endif %}",
        "{{- heads[role] }}",
        "{%- if heads[role] != " + assistant + " %}{{- ' ' + turn.text + " + end + " }}",
        "{%- elif turn.weight %}{%- generation %}" + reply + "{%- endgeneration %}",
        "{%- else %}" + reply + "{%- endif %}",
        "{%- endfor %}",
        "{%- if add_generation_prompt %}{{- " + assistant + " }}{%- endif %}",
    )
    return "\n".join(lines)


def template_of(tokenizer: Tokenizer, layout: int) -> str:
    """The chat template to export."""
    return tokenizer.config.get("chat_template") or BOS * bool(tokenizer.start) + template(layout)


def layout_of_template(text: str | None) -> int | None:
    """The layout of a chat template that palm-flash exported. None for any other."""
    earlier = EARLIER_TEMPLATES.get(hashlib.sha256(str(text).encode()).hexdigest()[:16])
    return next((layout for layout in (1, 2) if template(layout) == str(text).removeprefix(BOS)), earlier)


def _has_roles(messages: Messages) -> bool:
    return any(message.role != "text" for message in messages)


def _opening(messages: Messages) -> str:
    return HEADS["assistant"] if messages and messages[-1].role in ("system", "user") else ""


def _encode_after(last: list[int], text: str, alone: list[int], tokenizer: Tokenizer) -> list[int]:
    """The tokens of `text` after the token in `last`: those it has `alone`, less a space that SentencePiece adds."""
    at_start, after_end = _added_spaces(tokenizer)
    if last and at_start and not (after_end and last == [tokenizer.eos_token]):
        for anchor in ("\n", "0", ":", "\N{SNOWMAN}"):  # it takes that space, and must not merge with the text
            lead, whole = tokenizer.encode(anchor), tokenizer.encode(anchor + text)
            if lead and whole[: len(lead)] == lead:
                return whole[len(lead) :]
    return alone


@lru_cache(maxsize=8)
def _added_spaces(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether a space is put before a text, and whether `transformers` would put one after each end token too."""
    if not isinstance(tokenizer, SubwordTokenizer) or " " not in tokenizer.decode(tokenizer.encode("a") * 2):
        return False, False
    return True, '"prepend_scheme":"first"' not in tokenizer.backend.to_str()

"""Text to token ids and back: raw UTF-8 bytes by default, or any `tokenizer.json` of the `tokenizers` library."""

import codecs
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from palm_flash.extras import require

FILE_NAME, CONFIG_NAME = "tokenizer.json", "tokenizer_config.json"
# A tokenizer.json does not say which token ends a text. Unless a config does, the first of these in it is taken.
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<EOS>", "[EOS]", "[SEP]")
JOINT = "\ufdd0\ufdd1\ufdd2"  # noncharacters. Inside a special token's spelling, they keep it from being found


class Tokenizer(ABC):
    vocab_size: int
    eos_token: int
    special_tokens: Mapping[int, str] = {}  # how each is spelled, by its id
    fingerprint: str  # equal for tokenizers of equal content
    # A public model says how its tokenizer is used: "chat_template", "eos_token", "bos_token", "stop_tokens" and so on.
    config: Mapping[str, Any] = {}
    start: Sequence[int] = ()  # the BOS token, for a model that expects one before every text

    @property
    def stop_tokens(self) -> list[int]:
        """Any of these ends a reply."""
        return list(dict.fromkeys([self.eos_token, *self.config.get("stop_tokens", ())]))

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Token ids, with no special token added. Text that spells a special token stays text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Text. Invalid UTF-8 becomes U+FFFD; special tokens and ids outside the vocabulary are left out."""

    @abstractmethod
    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """`decode` in pieces, each given as soon as its characters are whole."""

    @abstractmethod
    def save(self, folder: Path) -> str:
        """Write what is needed into `folder`, and return the name to keep in config.json."""

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode_batch(self, rows: Iterable[Iterable[int]]) -> list[str]:
        return [self.decode(ids) for ids in rows]

    def byte_lengths(self) -> list[int]:
        """How many bytes of text each id stands for, within a text."""
        before = self.encode("a")
        texts = self.decode_batch([*before, token] for token in range(self.vocab_size))
        start = len(self.decode(before).encode())
        return [len(text.encode()) - start for text in texts]

    def same_file(self, other: "Tokenizer | None") -> bool:
        """Whether the two are equal apart from their configs."""
        return self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)


class ByteTokenizer(Tokenizer):
    """One token a byte. Valid UTF-8 never holds byte 255, which leaves it free to end a text."""

    vocab_size = 256
    eos_token = 255
    special_tokens: Mapping[int, str] = {255: END_TOKENS[0]}
    fingerprint = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Iterable[int]) -> str:
        return bytes([token for token in map(int, ids) if 0 <= token < 255]).decode(errors="replace")

    def byte_lengths(self) -> list[int]:
        return [1] * 255 + [0]

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        pieces = (bytes([token]) for token in map(int, ids) if 0 <= token < self.eos_token)
        return codecs.iterdecode(pieces, "utf-8", errors="replace")

    def save(self, folder: Path) -> str:
        return "bytes"


class SubwordTokenizer(Tokenizer):
    """A `tokenizer.json` file."""

    def __init__(self, path: Path, config: Mapping[str, Any] | None = None, end: str | None = None) -> None:
        """`end` is the end token of a tokenizer that has no `config`."""
        tokenizers = require("tokenizers", f"Reading {path}")
        try:
            self._json = _prepared(path.read_bytes())
            self.backend = tokenizers.Tokenizer.from_str(self._json)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is not a readable tokenizer.json ({error}); give a complete copy") from error
        vocabulary = self.backend.get_vocab()
        usual = next((name for name in END_TOKENS if name in vocabulary), None)
        if end not in (None, usual):  # the usual one needs no config, which would change the fingerprint
            if end not in vocabulary:
                raise ValueError(f"{path} lacks {end!r}, which the config beside it names as eos_token; correct that")
            config = dict.fromkeys(("bos_token", "eos_token", "pad_token"), end) | {"add_bos_token": False}
        self.config = config or {}
        end = self.config["eos_token"] if self.config.get("eos_token") in vocabulary else usual
        if end is None:
            raise ValueError(
                f"{path} has no end token; name one as eos_token in a {CONFIG_NAME} beside it, "
                f"or add one of {' '.join(END_TOKENS)} to its added_tokens"
            )
        self.backend.add_special_tokens([end])
        self.backend.encode_special_tokens = True  # that is, encode them as the ordinary text they are
        self.vocab_size = max(vocabulary.values()) + 1
        self.eos_token = vocabulary[end]
        content = self._json + (json.dumps(config, sort_keys=True) if config else "")
        self.fingerprint = hashlib.sha256(content.encode()).hexdigest()
        if config and config.get("add_bos_token", True):
            probe = self.backend.encode("a")
            self.start = probe.ids[: probe.special_tokens_mask.index(0)]
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens = {i: token.content for i, token in added.items() if token.special}
        self._lone_bytes = {i for name, i in vocabulary.items() if re.fullmatch(r"<0x[0-9A-F]{2}>", name)}
        # A byte-level decoder takes each letter for a byte, also in an added token, which is stored as plain text.
        self._respelled: dict[int, str] = {}
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        for i, token in added.items():
            text, decoder = token.content, self.backend.decoder
            is_new = decoder and not text.isascii() and self.backend.model.token_to_id(text) is None
            if is_new and decoder.decode([text]) != text == decoder.decode([spelled := as_bytes(text)[0][0]]):
                self._respelled[i] = spelled

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def escaped(self, text: str) -> str:
        """`text` in a form in which `encode_spelled` finds no special token, and which it encodes as `encode` does."""
        return _spelling(self)[1].sub(rf"\g<0>{JOINT}", text)

    def encode_spelled(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids of a text that spells its special tokens, as a chat template writes it, and each token's span."""
        encoding = _spelling(self)[0].encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Iterable[int]) -> str:
        if self._respelled:
            names = (self._respelled.get(i) or self.backend.id_to_token(i) for i in self._text_tokens(ids))
            return self.backend.decoder.decode(list(filter(None, names)))
        return self.backend.decode(list(self._text_tokens(ids)))

    def decode_batch(self, rows: Iterable[Iterable[int]]) -> list[str]:
        if self._respelled:
            return super().decode_batch(rows)
        size = self.vocab_size
        return self.backend.decode_batch([[token for token in map(int, ids) if 0 <= token < size] for ids in rows])

    def byte_lengths(self) -> list[int]:
        # Part of a character decodes to U+FFFD, so such tokens are measured by their spelling: a symbol a byte.
        lengths = super().byte_lengths()
        for token, text in enumerate(self.decode_batch([token] for token in range(self.vocab_size))):
            if token in self._lone_bytes:
                lengths[token] = 1
            elif "\ufffd" in text and "\ufffd" not in (spelling := self.backend.id_to_token(token)):
                lengths[token] = len(spelling)
        return lengths

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        # A token's text depends on what precedes it (a leading space may go), so the last piece stays as context.
        context: list[int] = []
        pending: list[int] = []
        for token in self._text_tokens(ids):
            pending.append(token)
            piece = self._continuation(context, pending)
            # A run of <0x..> tokens is decoded as a whole: one bad byte later on changes all of it.
            if piece and not piece.endswith("\ufffd") and token not in self._lone_bytes:
                yield piece
                context, pending = pending, []
        if piece := self._continuation(context, pending):
            yield piece

    def save(self, folder: Path) -> str:
        (folder / FILE_NAME).write_text(self._json, encoding="utf-8")
        return FILE_NAME

    def same_file(self, other: Tokenizer | None) -> bool:
        return isinstance(other, SubwordTokenizer) and self._json == other._json

    def _continuation(self, context: list[int], ids: list[int]) -> str:
        return self.decode(context + ids)[len(self.decode(context)) :]

    def _text_tokens(self, ids: Iterable[int]) -> Iterator[int]:
        return (i for i in map(int, ids) if 0 <= i < self.vocab_size and i not in self.special_tokens)


@lru_cache(maxsize=4)
def _spelling(tokenizer: SubwordTokenizer) -> tuple[Any, re.Pattern]:
    """A backend that finds special tokens and then deletes each JOINT, and a pattern for their first letters."""
    definition = json.loads(tokenizer.backend.to_str()) | {"post_processor": None}
    for token in definition["added_tokens"]:
        token["normalized"] &= not token["special"]
    steps = [{"type": "Replace", "pattern": {"String": JOINT}, "content": ""}, definition["normalizer"]]
    definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
    names = "|".join(map(re.escape, tokenizer.special_tokens.values()))
    return tokenizer.backend.from_str(json.dumps(definition)), re.compile(f"(?={names}).", re.DOTALL)


def _prepared(file: bytes) -> str:
    """One spelling of a tokenizer.json, without the settings that would cut, pad or randomise a text's tokens."""
    definition = json.loads(file) | {"truncation": None, "padding": None}
    model = definition["model"]
    if model.get("dropout"):
        model["dropout"] = None
    if isinstance(model["vocab"], list):
        # A Unigram model also holds its special tokens as ordinary pieces; a very low score keeps text from them.
        special = {token["content"] for token in definition["added_tokens"] if token["special"]}
        model["vocab"] = [[piece, -1e4 if piece in special else score] for piece, score in model["vocab"]]
    return json.dumps(definition, sort_keys=True)


def load_tokenizer(spec: str | Path = "bytes") -> Tokenizer:
    """The tokenizer named by "bytes", a tokenizer.json, a folder that holds one, or a Hugging Face Hub name."""
    if spec == "bytes":
        return ByteTokenizer()
    path = Path(spec).expanduser()
    if str(spec).startswith("bpe:") and not path.exists():
        raise ValueError(f"--tokenizer {spec} trains a new tokenizer, which only pretrain does, and for a new model")
    if path.is_dir():
        path /= FILE_NAME
    elif not path.exists() and isinstance(spec, str) and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", spec):
        path = hub_file(spec, FILE_NAME)
        with suppress(FileNotFoundError):
            hub_file(spec, CONFIG_NAME)  # the cache puts it in the same folder
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; give 'bytes', a {FILE_NAME}, its folder or a Hub name")
    return SubwordTokenizer(path, end=_named_end(path.parent) if path.name == FILE_NAME else None)


def _named_end(folder: Path) -> str | None:
    """The eos_token in a tokenizer_config.json, or else in the config.json of one of our models."""
    path = next((folder / name for name in (CONFIG_NAME, "config.json") if (folder / name).is_file()), None)
    if path is None:
        return None
    try:
        config = json.loads(path.read_bytes())
        end = (config if path.name == CONFIG_NAME else config.get("tokenizer_config", {})).get("eos_token")
        return end and str(end["content"] if isinstance(end, dict) else end)
    except (ValueError, AttributeError, KeyError) as error:
        raise ValueError(f"{path} is not a readable config ({error}); give a complete copy") from error


def hub_file(repository: str, name: str, commit: str | None = None) -> Path:
    """A file of a model on the Hugging Face Hub, in the client's cache. One that it lacks is a FileNotFoundError."""
    hub = require("huggingface_hub", f"{repository} is not a local path, and fetching it from the Hub")
    try:
        return Path(hub.hf_hub_download(repository, name, revision=commit))
    except Exception as error:  # the HTTP client's errors, which differ between versions, come through unwrapped
        is_absent = isinstance(error, FileNotFoundError) or type(error).__name__.endswith("EntryNotFoundError")
        raise (FileNotFoundError if is_absent else OSError)(
            f"{repository} is not a local path, and the Hub gave no {name} for it ({type(error).__name__}); "
            "check the name, the connection and the free disk space"
        ) from error

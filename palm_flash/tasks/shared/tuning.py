"""What all tuning commands share: their settings, and opening the model to tune."""

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from palm_flash.checkpoint.building import flat
from palm_flash.checkpoint.folder import read_model
from palm_flash.checkpoint.pretrained import Model, Pretrained
from palm_flash.data import chat, v1
from palm_flash.data.records import Record
from palm_flash.data.records.columns import parse_columns
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.distributed import world
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.palm import PaLM
from palm_flash.reward import DEFAULT_LENGTH
from palm_flash.runs.folder import stored_settings, trained_length
from palm_flash.tasks.shared.loading import load_for_text
from palm_flash.tasks.shared.quantization import Method
from palm_flash.training.config import TrainConfig, began_as
from palm_flash.training.precision import pick_device
from palm_flash.training.task import weights_device

LORA_LR_FACTOR = 10  # few weights learn, and half of them start from zero
PUBLIC_WIDTH = 192  # public weights are tuned at the default rate times this over their width
PUBLIC_CPU_LENGTH = 256  # on a CPU, their default seq_len


class _LoRARate(float):
    """The default learning rate under LoRA, which a copy of the config without LoRA can tell from a chosen one."""


@dataclass(frozen=True, kw_only=True)
class TuneConfig:
    model: str = ""
    """The PaLM to start from: a run folder, a model folder or a Hugging Face Hub id."""
    valid: str | tuple[str, ...] | None = None
    """A file of validation records. Unset, --valid-share of the training records are held out instead."""
    valid_share: float = 0.1
    """The fraction of the records held out for validation. Records with the same prompt stay in the same split."""
    columns: tuple[str, ...] = ()
    """Map the file's columns to the expected fields, as FIELD=COLUMN. For example: prompt=title response=body."""
    chat_layout: int | None = None
    """How chats become tokens. 2 puts the end token after every message, and 1 only after the last. 0 reads records as
    runs of format version 1 did. Unset, the model keeps its layout."""
    tokenizer: str | None = None
    """Only for a model saved without a tokenizer: bytes, a tokenizer.json, its folder or a Hugging Face Hub id."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""
    seq_len: int | None = None
    """Records are truncated to this many tokens. Unset: the length that the model was trained at, else 1024, and at
    most 256 for public weights on a CPU."""
    lora: bool = False
    """Freeze the model and train LoRA adapters. This makes the default --lr ten times as large."""
    lora_r: int = 8
    """Rank of the LoRA adapters, with --lora."""
    quantize: Method | None = None
    """With --lora, quantize the frozen weights by this method to save memory."""
    train: TrainConfig = TrainConfig(steps=500)  # noqa: RUF009 - it is frozen

    def __post_init__(self) -> None:
        check_range(self, "seq_len", 2, MAX_SIZE, whole=True)
        check_range(self, "lora_r", 1, MAX_SIZE, whole=True)
        check_range(self, "valid_share", 0, 1)
        parse_columns(self.columns)
        if self.chat_layout not in (None, v1.LAYOUT, 1, 2):
            raise ValueError(f"chat_layout must be 2, 1 or 0, not {self.chat_layout!r}")
        if self.quantize and not self.lora:
            raise ValueError("quantized weights cannot learn; add --lora, or leave out --quantize")
        if self.has_default_rate:
            default = type(self).train.lr
            rate = _LoRARate(default * LORA_LR_FACTOR) if self.lora else default
            object.__setattr__(self, "train", replace(self.train, lr=rate))

    @property
    def has_default_rate(self) -> bool:
        """False also for a chosen rate that equals the default."""
        return self.train.lr is type(self).train.lr or isinstance(self.train.lr, _LoRARate)


Config = TypeVar("Config", bound=TuneConfig)


def open_model(config: Config) -> tuple[PaLM, Config]:
    """The model on its device with its tokenizer, and the config with `seq_len` and `chat_layout` set."""
    return open_as(PaLM, config)


def open_as(kind: type[Model], config: Config) -> tuple[Model, Config]:
    if not config.model:
        raise ValueError("give --model, the run folder or model folder to start from")
    where = config.model, config.tokenizer, weights_device(config.train), config.model_class
    model, tokenizer = load_for_text(kind, *where, quantize=config.quantize, trains=not config.lora)
    model.tokenizer = as_resumed(tokenizer, config.train) if config.tokenizer else tokenizer
    return model, settled(model, config)


def as_resumed(tokenizer: Tokenizer, train: TrainConfig) -> Tokenizer:
    """A run keeps the end token that it began with, whatever the tokenizer's config says by now."""
    with suppress(FileNotFoundError, ValueError):  # a resume needs only the state, and its next save replaces the model
        if train.resumed and (own := read_model(train.resumed).tokenizer) and own.same_file(tokenizer):
            return own
    return tokenizer


def settled(model: Pretrained, config: Config) -> Config:
    """The config with `seq_len` and `chat_layout` set, and a rate that suits the model. The model notes the layout."""
    layout = chat.layout_of(model.metadata) if config.chat_layout is None else config.chat_layout
    layout = v1.LAYOUT if began_as(config.train) == 1 else layout
    if layout != chat.LAYOUT and model.tokenizer and "chat_template" in model.tokenizer.config:
        raise ValueError("the model has a chat template of its own; leave out --chat-layout")
    if layout == v1.LAYOUT:
        model.metadata = {name: value for name, value in model.metadata.items() if name != "chat"}
    else:
        length = config.model and trained_length(config.model)  # version 1 has it in the run alone
        model.metadata = {**({"trained_length": length} if length else {}), **model.metadata, "chat": layout}
    length = default_length(config.model, model)
    if "base" in model.metadata:
        if config.has_default_rate:
            rate = public_rate(config.train.lr, flat(model.settings())["dim"])
            config = replace(config, train=replace(config.train, lr=rate))
        if pick_device(config.train.device).type == "cpu":
            length = min(length, PUBLIC_CPU_LENGTH)
    return replace(config, seq_len=config.seq_len or length, chat_layout=layout)


def public_rate(default: float, dim: int) -> float:
    """Adam moves every weight by about the rate, so a step changes a layer's output in proportion to its width."""
    return float(f"{default * min(PUBLIC_WIDTH / dim, 1):.2g}")


def default_length(source: str, model: Pretrained) -> int:
    return (source and trained_length(source)) or model.metadata.get("trained_length") or DEFAULT_LENGTH


def resumed_settings(config: TuneConfig) -> dict[str, Any]:
    """Those of the run that `config` resumes, if any. An option that is left to us keeps what it had there."""
    return stored_settings(Path(config.train.out)) if config.train.resume and config.train.out else {}


def check_can_stop(palm: PaLM, config: TuneConfig) -> None:
    """Where policy and reference share the embedding, the end token's row has to stay as it is."""
    if config.lora and palm.metadata.get("end_token_trained") is False:
        say("warning: the model's end token is untrained, and adapters will not teach it to stop; run sft first")


def check_uses_template(tokenizer: Tokenizer | None, records: Iterable[Record]) -> None:
    """A chat model answers a question only inside its template. Given it as plain text, it continues the text."""
    plain = next((record for record in records if record.prompt and not record.is_chat), None)
    if plain and tokenizer and "chat_template" in tokenizer.config:
        cause = f"{plain.where} is a plain prompt, so the model's chat template is not applied to it"
        say(f"warning: {cause}; if it is a question for the assistant, add --columns instruction=prompt")


def fingerprint(model: Pretrained) -> str:
    """A hash of the weights. A checkpoint holds only those that learn, so a resume must find the others unchanged."""
    digest = hashlib.sha256(json.dumps(model.settings(), sort_keys=True).encode())
    for tensor in model.saved().tensors.values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """For making new weights, which are drawn on the CPU: they are the same in every process."""
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def say(text: str) -> None:
    if world.rank() == 0:
        print(text, file=sys.stderr)

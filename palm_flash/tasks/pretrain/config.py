"""What a pretraining run can set, and the settings that follow from its corpus."""

import math
from dataclasses import MISSING, dataclass, fields, replace

import torch

from palm_flash.data.corpus import Corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.order import Mix
from palm_flash.data.terminal import warn
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.distributed import world
from palm_flash.layers.config import PaLMConfig, check_range
from palm_flash.runs.settings import RENAMED
from palm_flash.training import precision
from palm_flash.training.config import TrainConfig
from palm_flash.training.task import DataSize
from palm_flash.training.user_code import palm_class


@dataclass(frozen=True)
class PretrainConfig:
    model: PaLMConfig
    train: TrainConfig
    data: str | tuple[str, ...] | None = None
    """The corpus: enwik8, files, folders, globs or hf:// paths. Unset: data/enwik8 if present, else a built-in one."""
    tokenizer: str | None = "bytes"
    """bytes; bpe:N, to train a tokenizer of N tokens on the training split; or a tokenizer.json, its folder or a
    Hugging Face Hub id. With --model, that model's tokenizer is used."""
    seq_len: int = 1024
    """Sequence length: tokens in a training window."""
    short_share: float = 0.0
    """Train on shorter sequences (--short-len) for this first fraction of the run, which speeds up early learning."""
    short_len: int = 256
    """Sequence length during --short-share. It must divide --seq-len."""
    dropout: float | None = None
    """Sets both --ff-dropout and --residual-dropout. Unset, with both at 0, a run of more epochs gets more dropout."""
    sample_tokens: int = 256
    """Tokens in the sample that is printed at each evaluation, as far as --seq-len allows. 0 prints none."""
    context_parallel: int = 1
    """Under torchrun, split each sequence over this many processes, with ring attention."""
    model_class: str | None = None
    """Your own subclass of PaLM, as MODULE:CLASS."""
    valid: str | tuple[str, ...] | None = None
    """Separate validation text: all of --data is then trained on. Unset, --data is split 90/5/5 (train/valid/test)."""
    start_from: str | None = None
    """Continue pretraining this run folder, model folder or Hub id. Its architecture and tokenizer are kept."""
    reading: Reading = Reading()  # noqa: RUF009 - it is frozen
    mix: tuple[float, ...] = ()
    """One weight per --data source: its share of each batch. Each source is then split and evaluated separately."""

    def __post_init__(self) -> None:
        check_range(self, "seq_len short_len context_parallel", 1, 2**24, whole=True)
        check_range(self, "sample_tokens", 0, whole=True)
        check_range(self, "dropout short_share", 0, 1)
        if self.mix:
            Mix(self.data, self.mix)  # which refuses wrong weights
        if not self.model.causal:
            raise ValueError("pretraining predicts the next token, which needs a causal model; leave out --no-causal")
        model = self.model
        if self.context_parallel > 1 and (model.attn_dropout or not model.flash_attn or model.attn_backend != "auto"):
            raise ValueError("context_parallel needs attn_dropout=0, flash_attn=True and attn_backend=auto")
        flags = {RENAMED.get(f.name, f.name) for kind in (PretrainConfig, TrainConfig, Reading) for f in fields(kind)}
        if hidden := sorted((flags | {"config", "preset", "help"}) & {field.name for field in fields(model)}):
            flag = f"--{hidden[0].replace('_', '-')}"
            raise ValueError(f"the field {hidden[0]} of {type(model).__name__} would hide the flag {flag}; rename it")

    @property
    def shares(self) -> list[float]:
        """Each corpus's share of the rows. Without `mix`, there is one corpus."""
        return Mix(self.data, self.mix).shares if self.mix else [1.0]


def with_model_class(config: PretrainConfig, model_class: str | None) -> PretrainConfig:
    """`config` with the options of that class's `config_class`. A default that the class changes wins over a preset."""
    kind = palm_class(model_class).config_class
    if isinstance(config.model, kind):
        return config
    ours = {field.name: field.default for field in fields(PaLMConfig)}
    for field in fields(kind):
        if field.name not in ours and field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"the field {field.name} of {kind.__name__} has no default; give it one")
    inherited = [field.name for field in fields(kind) if field.name in ours and field.default == ours[field.name]]
    return replace(config, model=kind(**{name: getattr(config.model, name) for name in inherited}))


def data_size(config: PretrainConfig, corpora: list[Corpus]) -> DataSize:
    tokens, step_tokens = sum(len(corpus.train.tokens) for corpus in corpora), config.train.batch_size * config.seq_len
    documents = sum(max(corpus.train.documents, 1) for corpus in corpora)
    return DataSize(documents, tokens, tokens / step_tokens, step_tokens)


def resolved(
    config: PretrainConfig, corpora: list[Corpus], tokenizer: Tokenizer, device: torch.device
) -> PretrainConfig:
    """The config with nothing left unset: a vocabulary that holds the tokenizer, regularisation and evaluations."""
    model, train = config.model, config.train
    if config.short_share and config.seq_len % config.short_len:
        warn(f"short_share has no effect, since short_len={config.short_len} does not divide seq_len={config.seq_len}")
    if model.num_tokens < tokenizer.vocab_size:
        model = replace(model, num_tokens=-(-tokenizer.vocab_size // 128) * 128)  # matrix products prefer round sizes
    if (steps := data_size(config, corpora).steps(train)) is not None:
        tokens: float = steps * train.batch_size * config.seq_len
    else:
        flops = 0.35 * (precision.peak_flops(device) or (1e14 if device.type == "cuda" else 3e11)) * world.size()
        tokens = (train.seconds or 0) * flops / model.flops_per_token(config.seq_len)
    # A text that is seen twice needs no help against memorising. From there, more is added with each doubling.
    passes = max(share * tokens / len(corpus.train.tokens) for share, corpus in zip(config.shares, corpora))
    doublings = min(max(math.log2(passes / 2), 0), 5)
    dropout = config.dropout
    if dropout is None and not (model.ff_dropout or model.residual_dropout):
        dropout = round(0.05 * doublings, 2)
    if dropout is not None:
        for name in ("ff_dropout", "residual_dropout"):
            if (rate := getattr(model, name)) not in (0, dropout):
                warn(f"dropout={dropout} replaces {name}={rate}; give --dropout None to keep it")
        model = replace(model, ff_dropout=dropout, residual_dropout=dropout)
    if train.weight_decay is None:
        train = replace(train, weight_decay=round(0.05 + 0.07 * doublings, 2))
    if not train.eval_every and 2 * sum(len(c.valid.tokens) for c in corpora[: 1 if config.valid else None]) > tokens:
        train = replace(train, eval_every=steps or 2**62)  # five evaluations would take as long as the training
    return replace(config, model=model, train=train, dropout=dropout)

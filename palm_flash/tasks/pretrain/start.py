"""What a run loads before its first step: the tokenizer, the corpus, and any model that it goes on from."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import fields, replace

import torch

from palm_flash.checkpoint.pretrained import FREE
from palm_flash.data import bpe
from palm_flash.data.corpus import Corpus, load_corpora, load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer
from palm_flash.distributed import world
from palm_flash.layers.config import PaLMConfig
from palm_flash.palm import PaLM
from palm_flash.reward import merge_default_scope
from palm_flash.runs.folder import stored_progress, trained_length
from palm_flash.tasks.pretrain.config import PretrainConfig
from palm_flash.tasks.shared.loading import load_for_text, saved_header
from palm_flash.tasks.shared.tuning import as_resumed, public_rate
from palm_flash.training.config import TrainConfig

SHAPE = [field.name for field in fields(PaLMConfig) if field.name not in FREE]
RATE_SHARE = 0.25  # of a recipe's learning rates, which are for new weights


def continuing(config: PretrainConfig, source: str) -> PretrainConfig:
    """`config` set to go on from a model: its shape, tokenizer and sequence length, and lower learning rates."""
    header, train = saved_header(source), config.train
    if header.get("kind") != "palm":
        raise ValueError(f"{source} is not the folder of a PaLM; give a run folder, or one from save_pretrained")
    names = {field.name for field in fields(config.model)} - FREE  # with the options of a user's `config_class`
    shape = {name: value for name, value in header["config"].items() if name in names}
    shape |= {name: tuple(shape[name]) for name in shape if isinstance(getattr(config.model, name), tuple)}
    metadata = header.get("metadata", {})
    seq_len = metadata.get("trained_length") or trained_length(source) or config.seq_len
    train = replace(train, lr=train.lr * RATE_SHARE, muon_lr=train.muon_lr * RATE_SHARE)
    if "base" in metadata:  # public weights go on as they are tuned, within the length that suits this machine
        train = replace(train, optimizer="adamw", lr=public_rate(TrainConfig.lr, shape["dim"]))
        seq_len = min(seq_len, config.seq_len)
    return replace(
        config, start_from=source, tokenizer=None, model=replace(config.model, **shape), seq_len=seq_len, train=train
    )


def load_start(config: PretrainConfig) -> tuple[PaLM, Tokenizer]:
    """The model to go on from, with its adapters merged. A resume takes the run's own, so the first may be gone."""
    train = config.train
    source, device = str(train.resumed or config.start_from), torch.device("meta" if train.dry_run else "cpu")
    palm, tokenizer = load_for_text(PaLM, source, config.tokenizer, device, config.model_class, trains=True)
    for name in SHAPE:
        if (theirs := getattr(palm.config, name)) != (ours := getattr(config.model, name)):
            raise ValueError(f"{source} has {name}={theirs}, not {ours}; leave out --{name.replace('_', '-')}")
    merge_default_scope(palm)
    return palm, tokenizer


def new_tokenizer(config: PretrainConfig) -> Tokenizer:
    """The tokenizer of a run from scratch. One that the run trained for itself is not trained again on a resume."""
    train = config.train
    if (size := bpe.size_asked(config.tokenizer)) is None:
        return as_resumed(load_tokenizer(config.tokenizer or "bytes"), train)
    if train.resumed:
        return load_for_text(PaLM, train.resumed, None, torch.device("meta"), config.model_class)[1]
    return bpe.cached_bpe(bpe.open_texts(config.data, config.mix, config.reading, config.valid is None), size)


def open_corpora(config: PretrainConfig, tokenizer: Tokenizer) -> tuple[PretrainConfig, list[Corpus]]:
    """One corpus, or with `mix` one for each source; and the config, with the reading of a run that is resumed."""
    corpora, train = _shared_corpora(config, tokenizer), config.train
    stored = stored_progress(train.resumed) if train.resumed else None
    is_earlier = stored and "mix" not in stored["config"] and config.reading == Reading()
    if stored and is_earlier and stored["data_hash"] != corpora[0].sha256:
        # Releases before `mix` read a table's bytes, and not its rows. The resume refuses any other difference.
        config = replace(config, reading=Reading(raw=True))
        corpora = _shared_corpora(config, tokenizer)
    for corpus in corpora:
        has_held_out = corpus.valid.num_bytes and (config.valid or corpus.test.num_bytes)
        if len(corpus.train.tokens) <= config.seq_len or not has_held_out:
            shares = "which" if config.valid else "and each 5% held-out split must hold some, while the other 90%"
            raise ValueError(
                f"the corpus {corpus.name} is too short: {len(corpus.whole.tokens)} tokens, {shares} must be more "
                f"than seq_len={config.seq_len}; give more text or lower --seq-len"
            )
    return config, corpora


def _shared_corpora(config: PretrainConfig, tokenizer: Tokenizer) -> list[Corpus]:
    """Under torchrun, the first process fills the cache, then the first of each other machine, then the rest read."""

    def load() -> list[Corpus]:
        if config.mix and config.data:
            return load_corpora(config.data, tokenizer, config.reading, config.valid)
        return [load_corpus(config.data, tokenizer, config.reading, config.valid)]

    if world.size() == 1:
        return load()
    turn = 0 if world.rank() == 0 else 1 if os.environ.get("LOCAL_RANK") == "0" else 2
    return [_while_others_wait(load if now == turn else None) for now in range(3)][turn].result()


def _while_others_wait(load: Callable[[], list[Corpus]] | None) -> "Future[list[Corpus]]":
    """Encoding may take hours. It runs in a thread while the processes keep meeting, so that none times out."""
    outcome: Future = Future()

    def work() -> None:
        try:
            outcome.set_result(load and load())
        except Exception as error:
            outcome.set_exception(error)

    def is_done() -> bool:
        if not wait([outcome], timeout=0.25).done:
            return False
        outcome.result()  # a bad line ends every process
        return True

    threading.Thread(target=work, daemon=True).start()
    while not all(world.gather(is_done)):
        pass
    return outcome

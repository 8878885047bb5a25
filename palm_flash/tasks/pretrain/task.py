"""Pretraining: predict the next token of a corpus."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch

from palm_flash.checkpoint.folder import Saved
from palm_flash.checkpoint.state_dict import check_shapes
from palm_flash.data.chat import LAYOUT
from palm_flash.data.corpus import Corpus, Split
from palm_flash.data.files import short_name
from palm_flash.data.order import Mix
from palm_flash.data.tokenizer import Tokenizer
from palm_flash.distributed import world
from palm_flash.distributed.context_parallel import ContextParallel
from palm_flash.distributed.deferred_init import DeferredInit
from palm_flash.palm import PaLM
from palm_flash.tasks.pretrain.batches import MixedSampler, SequenceSampler, bits_per_byte
from palm_flash.tasks.pretrain.config import PretrainConfig, data_size, resolved, with_model_class
from palm_flash.tasks.pretrain.start import load_start, new_tokenizer, open_corpora
from palm_flash.training import precision
from palm_flash.training.config import began_as
from palm_flash.training.loop import Loop
from palm_flash.training.machine import check_batch_fits, check_fits
from palm_flash.training.parallel import is_sharded
from palm_flash.training.task import Batch, Loss, Task, weights_device
from palm_flash.training.user_code import palm_class


class Pretraining(Task):
    fixed_shapes = True
    model: PaLM

    def __init__(
        self,
        palm: PaLM,
        corpus: Corpus | list[Corpus],  # with `config.mix`, one for each source
        tokenizer: Tokenizer,
        config: PretrainConfig,
        draws: DeferredInit | None = None,
    ) -> None:
        self.model, self.config = palm, config
        self.corpora = corpora = corpus if isinstance(corpus, list) else [corpus]
        self.deferred_init, device = draws, palm.token_emb.weight.device if draws is None else draws.device
        self.size = data_size(config, corpora)
        self.mix = Mix(config.data, config.mix, config.train.seed) if config.mix else None
        self.sampler: SequenceSampler | MixedSampler
        if self.mix and config.data:
            self.data_name, self.data_hash = short_name(config.data), self.mix.sha256([c.sha256 for c in corpora])
            self.sampler = MixedSampler([c.train.tokens for c in corpora], config.seq_len, self.mix, device)
        else:
            self.data_name, self.data_hash = corpora[0].name, corpora[0].sha256
            self.sampler = SequenceSampler(corpora[0].train.tokens, config.seq_len, config.train.seed, device)
        palm.tokenizer = self.tokenizer = tokenizer
        train, ring_size = config.train, config.context_parallel
        self.context = ContextParallel(ring_size, train.timeout) if ring_size > 1 else None
        self.micro_batches = world.size() // ring_size * train.accumulate  # in one update
        if train.batch_size < self.micro_batches:
            raise ValueError(
                f"batch_size={train.batch_size} cannot fill {self.micro_batches} micro-batches on {world.size()} "
                "processes; raise --batch-size or --context-parallel, or lower --accumulate"
            )

    def updates(self, step: int, progress: float) -> Iterator[list[Batch]]:
        config, size = self.config, self.config.train.batch_size
        short = progress < config.short_share and config.seq_len % config.short_len == 0
        length = config.short_len if short else config.seq_len
        self.tokens += size * config.seq_len
        self.flops_per_token = config.model.flops_per_token(length)
        shares = world.share(range(step * size, (step + 1) * size), config.train.accumulate, config.context_parallel)
        yield [{"tokens": self.sampler.take(share).unfold(1, length + 1, length).flatten(0, 1)} for share in shares]

    def loss(self, batch: Batch) -> Loss:
        if self.context is not None:
            return Loss(*self.context.summed_loss(self.model, batch["tokens"]))
        return Loss(*self.model.outputs().summed_loss(batch["tokens"]))

    def plan(self, steps: int | None) -> dict[str, Any]:
        if self.mix is None:
            return {"unvalidated": missed} if (missed := self.corpora[0].unvalidated) else {}
        sizes = [len(corpus.train.tokens) / self.config.seq_len for corpus in self.corpora]
        return {"sources": self.mix.plan(sizes, steps and steps * self.config.train.batch_size)}

    def evaluate(self) -> dict[str, Any]:
        return self._scores("valid")

    def finish(self) -> dict[str, Any]:
        return self._scores("test") if self.corpora[0].test.num_bytes else {}

    def sample(self) -> str | None:
        if not self.config.sample_tokens:
            return None
        length = self.config.seq_len  # past the length it was trained at, a model writes noise
        prompt = self.corpora[0].valid.tokens[: min(48, length // 4 + 1)].tolist()
        count = min(self.config.sample_tokens, max(length - len(prompt), 1))
        new = self.model.generate(prompt=torch.tensor(prompt), max_new_tokens=count, temperature=0.8)
        return self.tokenizer.decode(prompt + new.tolist())

    def saved(self) -> Saved:
        return self.model.saved()

    def _scores(self, split: str) -> dict[str, float]:
        """Bits per byte. A mix has a figure for each source, and their mean by share, unless they share `--valid`."""
        name, first = f"{split}_bpb", self.corpora[0]
        if self.mix is None or self.config.valid:
            return {name: self._bits_per_byte(getattr(first, split))}
        scores = [self._bits_per_byte(getattr(corpus, split)) for corpus in self.corpora]
        mean = sum(share * score for share, score in zip(self.mix.shares, scores))
        return {name: mean} | {f"{name}/{source}": score for source, score in zip(self.mix.names, scores)}

    def _bits_per_byte(self, text: Split) -> float:
        rows = self.config.train.batch_size // self.micro_batches
        return bits_per_byte(self.model, text, self.config.seq_len, rows, self.tokenizer.eos_token, self.context)


def pretrain(config: PretrainConfig) -> dict[str, Any]:
    """Train a new PaLM, go on from a saved one or resume a run, and return the run's summary."""
    return pretraining_loop(config).run()


def pretraining_loop(config: PretrainConfig) -> Loop:
    device = precision.pick_device(config.train.device)
    world.join(config.train, device)
    config = with_model_class(config, config.model_class)
    if is_old := began_as(config.train) == 1:  # that version knew no documents
        config = replace(config, reading=replace(config.reading, raw=True))
    start, tokenizer = load_start(config) if config.start_from else (None, new_tokenizer(config))
    rows = -(-config.train.batch_size // (max(world.size() // config.context_parallel, 1) * config.train.accumulate))
    sharded = is_sharded(config.train)
    if not config.train.dry_run:  # a plan may be for another machine
        check_fits(config.model, device, world.size() if sharded else 1)
        advice = "lower --batch-size or --seq-len, or raise --accumulate"
        check_batch_fits(config.model, device, rows, config.seq_len // config.context_parallel, advice)
    config, corpora = open_corpora(config, tokenizer)
    config = resolved(config, corpora, tokenizer, device)

    kind, seed = palm_class(config.model_class), config.train.seed
    defers = sharded and kind is PaLM and start is None and not config.train.dry_run  # it replays only our own init
    deferred = DeferredInit(seed, device) if defers else None
    place = deferred.noting() if deferred else weights_device(config.train)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), place:
        torch.manual_seed(seed)
        if start is None:
            palm = kind.from_config(config.model)
        else:  # its settings hold any arguments of a subclass's constructor
            palm = kind.from_settings(start.settings() | config.model.arguments())
        palm.reset_parameters(output_scale=0)
    if start is not None:
        check_shapes(start.state_dict(), palm.state_dict(), str(config.start_from))
        palm.load_state_dict(start.state_dict())
    known = dict(start.metadata) if start is not None else {} if is_old else {"chat": LAYOUT}
    palm.metadata = known | {
        "trained_length": max(known.get("trained_length", 0), config.seq_len),
        "end_token_trained": bool(known.get("end_token_trained") or any(c.train.documents for c in corpora)),
    }
    return Loop(Pretraining(palm, corpora, tokenizer, config, deferred), config.train, asdict(config))

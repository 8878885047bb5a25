"""Supervised tuning (Ouyang et al. 2022): the next-token loss on the response and its end token, not on the prompt."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from palm_flash.data import v1
from palm_flash.data.examples import Example, demonstrations_batch, shown
from palm_flash.data.records import Record, RecordFile
from palm_flash.data.records.columns import ANSWERS, field_name, flag
from palm_flash.generation.loop import up_to_end
from palm_flash.palm import PaLM
from palm_flash.runtime.modules import GradientMask
from palm_flash.tasks.shared.dataset import Dataset, load_dataset
from palm_flash.tasks.shared.policy import actions, make_tunable, response_logprobs, response_loss
from palm_flash.tasks.shared.supervised import Supervised, SupervisedConfig
from palm_flash.tasks.shared.tuning import TuneConfig, open_model, say
from palm_flash.training.loop import Loop
from palm_flash.training.task import Batch, Loss

SAMPLE_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Fine-tune a model to write the responses in a file. From a preference pair, it learns the chosen response."""


class SFT(Supervised):
    model: PaLM

    def __init__(self, model: PaLM, data: Dataset, config: TuneConfig) -> None:
        super().__init__(model, data, config)
        # The end token's row of the embedding has to learn at some time, or a model never stops. Adapters cannot do it.
        self._end_row: Tensor | None = None
        self._masked: Tensor | None = None
        if config.chat_layout == v1.LAYOUT or model.tokenizer is None:
            return
        embedding = model.output_layer().weight
        if config.lora and not model.metadata.get("end_token_trained"):
            if not embedding.is_floating_point():
                say("The embedding is quantized, so the end token's row cannot learn; the model may not learn to stop")
                return
            say("The end token is not known to be trained, so its row of the embedding learns beside the adapters")
            embedding.requires_grad_()
            self._end_row = (torch.arange(len(embedding), device=self.device) == model.tokenizer.eos_token)[:, None]
        model.metadata = {**model.metadata, "end_token_trained": True}

    def loss(self, batch: Batch) -> Loss:
        embedding, end_row = self.model.output_layer().weight, self._end_row
        if end_row is not None and embedding is not self._masked:  # FSDP puts another parameter there during a pass
            embedding.register_hook(GradientMask(end_row))
            self._masked = embedding
        return Loss(response_loss(self.model, batch), actions(batch).sum())

    def evaluate(self) -> dict[str, Any]:
        logprobs = self.held_out(lambda batch: response_logprobs(self.model, batch)[0].sum(dim=1))
        return self.by_source(logprobs, _mean_loss)

    def sample(self) -> str:
        tokenizer, prompt = self.model.tokenizer, self.data.valid[0].prompt
        assert tokenizer is not None
        length = self.model.metadata.get("trained_length") or len(prompt) + SAMPLE_TOKENS
        prompt = prompt[-max(length - SAMPLE_TOKENS, length // 2) :]
        count = min(SAMPLE_TOKENS, length - len(prompt))
        generator = torch.Generator().manual_seed(self.train.seed)
        # It runs on past the end token, so that every process makes the same number of passes.
        new = self.model.generate(prompt=torch.tensor(prompt), max_new_tokens=count, generator=generator)
        return tokenizer.decode(prompt + new[up_to_end(new[None], tokenizer.stop_tokens)[0]].tolist())


def sft(config: SFTConfig) -> dict[str, Any]:
    """Run or resume supervised tuning, and return the summary."""
    palm, config = open_model(config)
    return Loop(sft_task(palm, config), config.train, asdict(config)).run()


def sft_task(palm: PaLM, config: SFTConfig, records: RecordFile | None = None, valid: RecordFile | None = None) -> SFT:
    options: dict[str, Any] = {"encoded": demonstrations_batch, "without": ("rejected", "rating"), "valid": valid}
    data = load_dataset(records or config.data, palm, config, _demonstration, **options)
    return SFT(make_tunable(palm, config), data, config)


def _mean_loss(logprobs: Tensor, examples: Sequence[Example]) -> dict[str, float]:
    return {"valid_loss": -logprobs.sum().item() / sum(sum(example.marks[0]) for example in examples)}


def _demonstration(record: Record) -> Record | None:
    if record.response is None:
        column = next((name for name in record.columns if field_name(name) in ANSWERS), "COLUMN")
        raise ValueError(
            f"{record.where}: there is nothing to learn; give 'prompt' with 'response', or 'text', "
            f"or name the reply with --columns {flag('response', column)}"
        )
    return replace(record, rejected=None, rating=None) if any(m.learned for m in shown(record)) else None

"""A reward model (Ouyang et al. 2022): PaLM's outputs, averaged over the real tokens, and a linear head."""

import copy
import reprlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from beartype import beartype
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.checkpoint.swapped import quantized_layers
from palm_flash.data.examples import encode, reward_layout
from palm_flash.data.records import Record, from_rows
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.layers.config import MAX_SIZE, check_range
from palm_flash.layers.sequences import Packing
from palm_flash.palm import PaLM
from palm_flash.runtime.dtypes import widen
from palm_flash.runtime.inputs import check_mask
from palm_flash.runtime.modules import evaluating

SCOPE = "reward"
DEFAULT_LENGTH, TEXTS_AT_ONCE = 1024, 32
LARGEST = torch.finfo(torch.float32).max


def merge_default_scope(palm: PaLM) -> None:
    """Leave `palm` behaving as it does, with no LoRA scopes: the default one is merged and the others are dropped."""
    if palm.default_scope is not None:
        palm.merge_finetune_params(palm.default_scope)
    for scope in list(palm.finetune_modules):
        palm.remove_finetune_params(scope)


class RewardModel(Pretrained):
    """A scalar reward, or with `num_binned_output` of 2 or more a distribution over that many ratings.

    It works on its own copy of `palm`. `dropout` acts on the pooled vector. With `use_lora` the copy is frozen and a
    LoRA scope learns. `bin_values` are the ratings that the bins stand for, 0, 1, 2 and so on unless given.
    """

    kind = "reward"
    palm_class: type[PaLM] = PaLM  # what a saved one is rebuilt on; `with_palm_class` gives another

    @beartype
    def __init__(
        self,
        palm: PaLM,
        dropout: float | int = 0.1,
        num_binned_output: int = 0,
        use_lora: bool = True,
        lora_r: int = 8,
        bin_values: tuple[float | int, ...] | list[float | int] | None = None,
    ) -> None:
        super().__init__()
        self.dropout, self.num_binned_output, self.use_lora, self.lora_r = dropout, num_binned_output, use_lora, lora_r
        check_range(self, "dropout", 0, 1)
        check_range(self, "num_binned_output", 0, MAX_SIZE, whole=True)
        self.binned = num_binned_output > 1
        self.bin_values = None if bin_values is None else list(bin_values)
        if self.bin_values is not None and len(self.bin_values) != num_binned_output:
            raise ValueError(f"bin_values has {len(self.bin_values)} values for num_binned_output={num_binned_output}")
        if not all(isinstance(value, int | float) and abs(value) <= LARGEST for value in bin_values or ()):
            raise ValueError(f"bin_values must be numbers that are finite in fp32, not {reprlib.repr(bin_values)}")

        if not use_lora and any(quantized_layers(palm)):
            raise ValueError("quantized weights cannot learn; pass use_lora=True, or start from the float model")
        self.palm, self.tokenizer = copy.deepcopy(palm, {id(palm.tokenizer): palm.tokenizer}), palm.tokenizer
        self.metadata = dict(palm.metadata)
        merge_default_scope(self.palm)
        self.palm.requires_grad_(not use_lora)
        if not palm.config.tie_embeddings:  # a reward needs no logits, and DDP would wait for this gradient
            self.palm.output_emb.requires_grad_(False)
        if use_lora:
            self.palm.add_finetune_params(SCOPE, lora_r)
            self.palm.default_scope = SCOPE

        like = palm.token_emb.weight
        self.prompt_embed = nn.Parameter(like.new_zeros(palm.config.dim))
        self.response_embed = nn.Parameter(like.new_zeros(palm.config.dim))
        # A scalar head has no bias: in a comparison of two rewards it would cancel, and never get a gradient.
        outputs = num_binned_output if self.binned else 1
        self.head = nn.Linear(palm.config.dim, outputs, bias=self.binned).to(like)
        # A scalar reward is reported as offset + scale x the head's output, so that ratings of any size can be learned.
        self.offset, self.scale = 0.0, 1.0

    def finetune_parameters(self) -> list[nn.Parameter]:
        """All that learns. The rest is frozen."""
        return [weight for weight in self.parameters() if weight.requires_grad]

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        prompt_lengths: Tensor | None = None,
        labels: Tensor | None = None,
        disable_lora: bool = False,
    ) -> Tensor:
        """Rewards (B,), or bin logits (B, bins). Given labels, their mean loss: cross-entropy over bins, else MSE.

        The prompt is marked by `prompt_mask`, or is the first `prompt_lengths` real tokens of each row.
        """
        tokens, mask = self.palm.checked(tokens, mask)
        prompt_mask = check_mask("prompt_mask", prompt_mask, tokens)
        if prompt_lengths is not None:
            if prompt_mask is not None or prompt_lengths.shape != tokens.shape[:1]:
                raise ValueError(f"give prompt_mask, or prompt_lengths of shape ({len(tokens)},), and not both")
            counted = (torch.ones_like(tokens) if mask is None else mask).cumsum(dim=1)
            prompt_mask = counted <= prompt_lengths.to(tokens.device)[:, None]
        prediction = self.predict(tokens, mask, prompt_mask, disable_lora)
        if labels is None:
            return prediction
        if labels.shape != tokens.shape[:1]:
            raise ValueError(f"labels must have shape ({len(tokens)},), one for each row, not {tuple(labels.shape)}")
        if not self.binned:
            return F.mse_loss(prediction, labels.to(prediction))
        if (wrong := labels[(labels < 0) | (labels >= self.num_binned_output) | (labels != labels.long())]).numel():
            raise ValueError(f"label {wrong[0].item()} is no bin: labels run from 0 to {self.num_binned_output - 1}")
        return F.cross_entropy(prediction, labels.to(prediction.device, torch.int64))

    def predict(
        self, tokens: Tensor, mask: Tensor | None, prompt_mask: Tensor | None, disable_lora: bool = False,
        packed: Packing | int | None = None, openings: Sequence[int] = (),
    ) -> Tensor:  # fmt: skip
        """`forward` without labels, trusting its arguments. `packed` is as in `PaLM.hidden_states`.

        With `openings`, it also rates each response by that many of its first tokens: (1 + openings, B, ...).
        """
        roles = torch.stack((self.response_embed, self.prompt_embed))
        # With no prompt marked the two embeddings add nothing, but still get a gradient, which DDP insists on.
        extra = 0 * roles.sum(dim=0) if prompt_mask is None else roles[1].where(prompt_mask[..., None], roles[0])
        options: dict[str, Any] = {"extra_embed": extra, "disable_lora": disable_lora}
        options |= {"packed": packed} if packed else {}
        hidden = widen(self.palm.outputs().hidden_states(tokens, mask, **options))
        mask = torch.ones_like(tokens, dtype=torch.bool, device=hidden.device) if mask is None else mask
        if not openings:
            return self._rate(hidden, mask)
        counted = (mask if prompt_mask is None else mask & ~prompt_mask).cumsum(dim=1)
        return torch.stack([self._rate(hidden, mask & (counted <= count)) for count in (mask.shape[1], *openings)])

    def _rate(self, hidden: Tensor, mask: Tensor) -> Tensor:
        pooled = hidden.where(mask[..., None], 0).sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        pooled = F.dropout(pooled, self.dropout, self.training)
        with torch.autocast(pooled.device.type, enabled=False):  # bf16 would round close rewards to ties
            out = widen(self.head(pooled.to(self.head.weight.dtype)))
        return out if self.binned else self.offset + self.scale * out[:, 0]

    def expected(self, prediction: Tensor) -> Tensor:
        """One number (B,) for each prediction: the reward itself, or the expected rating."""
        if not self.binned:
            return prediction
        values = prediction.new_tensor(self.bin_values or range(self.num_binned_output))
        return (prediction.softmax(dim=1) * values).sum(dim=1)

    @torch.no_grad()
    def score(
        self, tokens: Tensor | Iterable[str], mask: Tensor | None = None, prompt_mask: Tensor | None = None, *,
        prompts: Iterable[Any] | None = None,
    ) -> Tensor:  # fmt: skip
        """Rewards (B,) for token ids (B, T), or for a list of texts. Dropout is off, so a text always gets the same.

        With `prompts`, each a string or a list of messages, the texts are the responses to those.
        """
        if not isinstance(tokens, Tensor):
            if mask is not None or prompt_mask is not None:
                raise ValueError("mask and prompt_mask go with token ids; with texts, give prompts=[...]")
            return self._score_texts(tokens, prompts)
        if prompts is not None:
            raise ValueError("prompts go with texts; with token ids, give prompt_mask")
        with evaluating(self):
            return self.expected(self(tokens, mask, prompt_mask))

    def _score_texts(self, texts: Iterable[str], prompts: Iterable[Any] | None) -> Tensor:
        """They are read and cut as the `score` command reads the records of a file."""
        texts, device = [texts] if isinstance(texts, str) else list(texts), self.head.weight.device
        prompts = [""] * len(texts) if prompts is None else [prompts] if isinstance(prompts, str) else list(prompts)
        if len(prompts) != len(texts):
            raise ValueError(f"there are {len(texts)} texts and {len(prompts)} prompts; give one prompt for each text")
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise ValueError(f"score takes a tensor of token ids or strings, and was given {reprlib.repr(wrong[0])}")
        if self.tokenizer is None and self.palm.config.num_tokens != 256:
            raise ValueError("this reward model has no tokenizer; set its `tokenizer`, or give token ids")
        tokenizer, length = self.tokenizer or load_tokenizer("bytes"), self.trained_length
        examples = [
            encode(_record(text, prompt), tokenizer, length, False, reward_layout(self.metadata))
            for text, prompt in zip(texts, prompts)
        ]
        if cut := sum(example.truncated for example in examples):
            warnings.warn(f"{cut} of {len(texts)} texts were cut to the reward model's {length} tokens", stacklevel=4)
        scores = torch.zeros(len(examples), device=device)
        order = sorted(range(len(examples)), key=lambda index: examples[index].length)  # for little padding
        for batch in (order[start : start + TEXTS_AT_ONCE] for start in range(0, len(order), TEXTS_AT_ONCE)):
            rows = [examples[index].rows[0] for index in batch]
            ids = pad_sequence([torch.tensor(p + r) for p, r in rows], batch_first=True, padding_value=-1).to(device)
            prompt_mask = torch.arange(ids.shape[1]) < torch.tensor([[len(prompt)] for prompt, _ in rows])
            scores[batch] = self.score(ids.clamp(min=0), ids >= 0, prompt_mask.to(device)).float()
        return scores

    @property
    def trained_length(self) -> int:
        """Most tokens that it reads of a text."""
        return self.metadata.get("trained_length") or DEFAULT_LENGTH

    @classmethod
    def with_palm_class(cls, palm_class: type[PaLM]) -> type["RewardModel"]:
        """For a reward model on your own architecture: `RewardModel.with_palm_class(Mine).from_pretrained(folder)`."""
        return cls if palm_class is cls.palm_class else type(cls.__name__, (cls,), {"palm_class": palm_class})

    def architecture(self) -> str | None:
        return self.palm.architecture()

    def settings(self) -> dict[str, Any]:
        names = ("dropout", "num_binned_output", "use_lora", "lora_r", "bin_values", "offset", "scale")
        base: dict[str, Any] = self.palm.settings() | {"finetune_scopes": {}, "default_scope": None}
        return {"palm": base} | {name: getattr(self, name) for name in names}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "RewardModel":
        options = dict(settings)
        palm = cls.palm_class.from_settings(options.pop("palm"))
        offset, scale = options.pop("offset"), options.pop("scale")
        reward = cls(palm, **options)
        reward.offset, reward.scale = float(offset), float(scale)
        return reward


def _record(text: str, prompt: Any) -> Record:
    row = {"prompt": prompt, "response": text} if prompt else {"text": text}
    return from_rows([row], name="score").records[0] if prompt or text.strip() else Record("", "", text)

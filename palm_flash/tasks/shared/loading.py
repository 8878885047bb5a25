"""Opening a saved model to work on text."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from palm_flash.checkpoint.atomic import current
from palm_flash.checkpoint.folder import model_folder, read_model_header
from palm_flash.checkpoint.foreign import foreign_header, is_foreign
from palm_flash.checkpoint.hub import locate
from palm_flash.checkpoint.pretrained import Model, Pretrained
from palm_flash.checkpoint.state_dict import DIVERGED, check_finite
from palm_flash.checkpoint.swapped import quantized_layers
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel, merge_default_scope
from palm_flash.tasks.shared import quantization
from palm_flash.tasks.shared.quantization import Method, dequantize
from palm_flash.training.user_code import palm_class
from palm_flash.waiting import waiting_for


@waiting_for("the model to be loaded")
def load_for_text(
    kind: type[Model], source: str | Path, tokenizer: str | None, device: torch.device, model_class: str | None = None,
    *, quantize: Method | None = None, trains: bool = False,
) -> tuple[Model, Tokenizer]:  # fmt: skip
    """A model on `device`, and its tokenizer. `tokenizer` names one for a model that was saved without.

    `trains` says that all its weights are to learn. On the meta device, the weights are not read.
    """
    if model_class is None and (name := saved_class(source)):
        raise ValueError(f"{source} was saved from the class {name}; if you trust that code, add --model-class {name}")
    chosen: Any = kind
    if model_class is not None:
        own = palm_class(model_class)
        chosen = kind.with_palm_class(own) if issubclass(kind, RewardModel) else own
    model = chosen.outline(source) if device.type == "meta" else chosen.from_pretrained(source)
    palm = next(module for module in model.modules() if isinstance(module, PaLM))
    if trains and any(quantized_layers(model)):
        raise ValueError(
            f"{source} has int8 weights, which cannot learn; tune it with --lora, or start from the float model"
        )
    if device.type != "meta":
        _check_sound(model.to(device) if model_class and not quantize else model, palm, source)  # it may need a GPU
    if quantize is not None and device.type != "meta":
        merge_default_scope(dequantize(palm))
        quantization.quantize(palm, quantize, device)
    return model.to(device), attach_tokenizer(model, tokenizer, str(source))


def attach_tokenizer(model: Pretrained, tokenizer: str | Tokenizer | None, source: str) -> Tokenizer:
    """The model's own tokenizer, or else the one given, or else bytes. `source` names the model in errors."""
    vocabulary = next(module for module in model.modules() if isinstance(module, PaLM)).config.num_tokens
    if tokenizer is not None:
        named = load_tokenizer(tokenizer) if isinstance(tokenizer, str | Path) else tokenizer
        if not isinstance(named, Tokenizer):
            raise ValueError(f"tokenizer is a {type(named).__name__}; give its folder or Hub id, or a tokenizer.json")
        if model.tokenizer and not named.same_file(model.tokenizer):
            raise ValueError(f"{source} was trained with another tokenizer than {tokenizer}; leave out --tokenizer")
        model.tokenizer = model.tokenizer or named
    if model.tokenizer is None:
        if vocabulary != 256:
            raise ValueError(f"{source} has {vocabulary} tokens and was saved without a tokenizer; give --tokenizer")
        model.tokenizer = load_tokenizer("bytes")
    if model.tokenizer.vocab_size > vocabulary:
        raise ValueError(f"the tokenizer has {model.tokenizer.vocab_size} tokens, and {source} only {vocabulary}")
    return model.tokenizer


def saved_class(source: str | Path) -> str | None:
    """The name of the user's class that a model was saved from, if any."""
    return saved_header(source).get("class")


def saved_header(source: str | Path) -> dict[str, Any]:
    """The kind, config and metadata of a model folder, run folder or folder of `transformers`. A file has none."""
    path = locate(source)
    if not path.is_dir():
        return {}
    return foreign_header(path) if is_foreign(path) else read_model_header(current(model_folder(path) / "config.json"))


def _check_sound(model: nn.Module, palm: PaLM, source: str | Path) -> None:
    """A run that diverged may have saved weights that are still finite, and overflow once they are multiplied."""
    check_finite(dict(model.named_parameters()), source)
    with torch.no_grad():
        tokens = torch.linspace(0, palm.config.num_tokens - 1, 4, device=next(palm.parameters()).device).long()[None]
        if not palm(tokens, return_only_embedding=True).isfinite().all():
            raise ValueError(f"{source} has diverged: its outputs are not finite; {DIVERGED}")

"""Opening a saved model to work on text."""

from pathlib import Path

import torch

from palm_flash.checkpoint.pretrained import Model
from palm_flash.data.tokenizer import Tokenizer, load_tokenizer
from palm_flash.palm import PaLM


def load_for_text(
    kind: type[Model], source: str | Path, tokenizer: str | None, device: torch.device
) -> tuple[Model, Tokenizer]:
    """A model on `device`, and its tokenizer. `tokenizer` names one for a model that was saved without."""
    model = kind.from_pretrained(source).to(device)
    vocabulary = next(module for module in model.modules() if isinstance(module, PaLM)).config.num_tokens
    if tokenizer is not None:
        named = load_tokenizer(tokenizer)
        if model.tokenizer not in (None, named):
            raise ValueError(f"{source} was trained with another tokenizer than {tokenizer}; leave out --tokenizer")
        model.tokenizer = named
    if model.tokenizer is None:
        if vocabulary != 256:
            raise ValueError(f"{source} has {vocabulary} tokens and was saved without a tokenizer; give --tokenizer")
        model.tokenizer = load_tokenizer("bytes")
    if model.tokenizer.vocab_size > vocabulary:
        raise ValueError(f"the tokenizer has {model.tokenizer.vocab_size} tokens, and {source} only {vocabulary}")
    return model, model.tokenizer

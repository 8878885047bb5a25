"""`save_pretrained`, `from_pretrained` and `load`, for any model that can state its settings."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from palm_flash.checkpoint.atomic import replacing
from palm_flash.checkpoint.folder import Saved, read_model, write_model
from palm_flash.data.tokenizer import Tokenizer

Model = TypeVar("Model", bound="Pretrained")


class Pretrained(nn.Module, ABC):
    kind: str
    tokenizer: Tokenizer | None = None  # saved and loaded with the model

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that `from_settings` needs to build this model again, as JSON values."""

    @classmethod
    @abstractmethod
    def from_settings(cls: type[Model], settings: dict[str, Any]) -> Model: ...

    def saved(self) -> Saved:
        return Saved(self.kind, self.settings(), self.state_dict(), self.tokenizer)

    def save_pretrained(self, folder: str | Path) -> None:
        with replacing(Path(folder)) as staging:
            write_model(staging, self.saved())

    @classmethod
    def from_pretrained(cls: type[Model], source: str | Path, **changes: Any) -> Model:
        """The model in a model folder or run folder, on the CPU, in eval mode. `changes` override its settings."""
        saved = read_model(Path(source))
        with torch.device("meta"):
            model = cls.from_settings(saved.config | changes)
        model.load_state_dict(saved.tensors, assign=True)
        model.tokenizer = saved.tokenizer
        return model.eval()

    def load(self, path: str | Path) -> None:
        """Take the weights of a saved model of the same shape."""
        self.load_state_dict(read_model(Path(path)).tensors)

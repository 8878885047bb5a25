"""The part of `PaLM` that is about its settings: building one from them, stating them and changing them."""

import inspect
from dataclasses import fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from palm_flash.layers.config import PRESETS, PaLMConfig
from palm_flash.layers.inputs import check_tokens
from palm_flash.layers.scopes import Scoped

Model = TypeVar("Model", bound="Configured")


class Configured(Scoped):
    activation_checkpointing = False  # keep each block's input alone, and run the block again in the backward pass
    fixed_shapes = False  # a promise that batches come in few shapes, which lets attention use cuDNN
    use_twins = True  # False runs every layer as it is written, still with flash attention

    config_class: type[PaLMConfig] = PaLMConfig  # a subclass's own fields are its options and flags, and are saved
    _own_arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Note the arguments that a subclass's constructor keeps for itself, which are saved beside the config."""
        palm, signature = super().__new__(cls), inspect.signature(cls.__init__)
        given = kwargs | dict(zip(list(signature.parameters)[1:], args))
        known = {"finetune_scopes", *(field.name for field in fields(cls.config_class))}
        defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        changed = {k: v for k, v in given.items() if k not in known and (k not in defaults or v is not defaults[k])}
        vars(palm)["_own_arguments"] = changed
        return palm

    @classmethod
    def from_config(cls: type[Model], config: PaLMConfig) -> Model:
        return cls(**config.arguments())

    @classmethod
    def from_preset(cls: type[Model], name: str, **changes: Any) -> Model:
        if name not in PRESETS:
            raise ValueError(f"no preset {name!r}; choose from {', '.join(PRESETS)}")
        sizes = {size: getattr(PRESETS[name], size) for size in ("num_tokens", "dim", "depth", "heads", "dim_head")}
        return cls.from_config(cls.config_class(**sizes | changes))

    @classmethod
    def from_settings(cls: type[Model], settings: dict[str, Any]) -> Model:
        tuples = {field.name for field in fields(cls.config_class) if "tuple" in str(field.type).lower()}
        options = {k: tuple(v) if k in tuples and isinstance(v, list) else v for k, v in settings.items()}
        ranks, default_scope = options.pop("finetune_scopes"), options.pop("default_scope")
        palm = cls(**options)
        for scope, rank in ranks.items():
            palm.add_finetune_params(scope, rank)
        palm.default_scope = default_scope
        palm.adapters()  # raises if that scope is not there
        return palm

    def settings(self) -> dict[str, Any]:
        config = self.config.arguments() | self._own_arguments | {"attn_backend": "auto"}  # one machine's choice
        return config | {"finetune_scopes": self.scope_ranks(), "default_scope": self.default_scope}

    def architecture(self) -> str | None:
        """The user's class that this model was built from, as MODULE:CLASS; or else that of a block put into it."""
        kinds = (type(module) for module in (self, *self.layers))
        kinds = (kind.__bases__[1] if kind.__bases__[0].__name__ == "FSDPModule" else kind for kind in kinds)
        own = [kind for kind in kinds if not kind.__module__.startswith(("palm_flash.", "torch."))]
        return f"{own[0].__module__}:{own[0].__name__}" if own else None

    def set_dropout(self: Model, dropout: float) -> Model:
        """Set attention and feed-forward dropout, and residual dropout and `nn.Dropout` layers where there are any."""
        names = ["attn_dropout", "ff_dropout", *["residual_dropout"] * bool(self.config.residual_dropout)]
        rates: dict[str, Any] = dict.fromkeys(names, dropout)
        for module in self.modules():
            if isinstance(config := getattr(module, "config", None), PaLMConfig):
                module.config = replace(config, **rates)  # type: ignore[assignment]
            elif isinstance(module, nn.Dropout):
                module.p = dropout
        return self

    def checked(self, tokens: Tensor, mask: Tensor | None, for_loss: bool = False) -> tuple[Tensor, Tensor | None]:
        """Valid tokens and their mask. Negative ids are padding in a non-causal model; so is a loss's ignore index."""
        padding, ignored = None, self.config.cross_entropy_ignore_index
        if not self.config.causal:
            padding = tokens < 0
        elif for_loss and ignored < 0 and tokens.dtype != torch.uint8:
            padding = tokens == ignored
        return check_tokens(tokens, mask, self.config.num_tokens, padding)

    @property
    def _no_split_modules(self) -> tuple[str, ...]:
        """What Accelerate keeps on one device, and wraps for FSDP."""
        return tuple({type(block).__name__: None for block in self.layers})

"""`save_pretrained`, `from_pretrained` and `load`, for any model that can state its settings."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from palm_flash.checkpoint import building
from palm_flash.checkpoint.atomic import replacing
from palm_flash.checkpoint.building import empty, empty_like, flat, json_only
from palm_flash.checkpoint.folder import Saved, check_replaceable, int8_names, read_model, write_model
from palm_flash.checkpoint.foreign import is_foreign, read_foreign
from palm_flash.checkpoint.hub import locate
from palm_flash.checkpoint.peer import from_peer, is_peer
from palm_flash.checkpoint.state_dict import check_dtypes, check_scales, check_tensors, read_state_dict
from palm_flash.checkpoint.swapped import fill, lossy_layer, make_int8, stored_tensors, swapped_layer
from palm_flash.data.tokenizer import Tokenizer

Model = TypeVar("Model", bound="Pretrained")
CLASS_NAMES = {"palm": "PaLM", "reward": "RewardModel"}
# Settings that are no constructor's arguments. `load` takes them from the file, like weights.
LEARNED = ("default_scope", "offset", "scale")
# Settings that `load` lets differ: they leave the outputs of a model in eval mode alone, or show in its shapes.
FREE = {
    *("attn_dropout", "ff_dropout", "residual_dropout", "dropout", "z_loss", "cross_entropy_ignore_index"),
    *("flash_attn", "attn_backend", "lora_r", "finetune_scopes", *LEARNED),
}


class Pretrained(nn.Module, ABC):
    kind: str
    tokenizer: Tokenizer | None = None  # saved and loaded with the model
    metadata: Mapping[str, Any] = {}  # likewise: JSON values about its training. Assign a new mapping to change it
    _own_arguments: dict[str, Any]  # those that a subclass's constructor keeps for itself, to be saved with the config

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__new__(cls)
        if hasattr(cls, "config_class"):
            vars(model)["_own_arguments"] = building.own_arguments(cls, args, kwargs)
        return model

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """All that `from_settings` needs to build this model again, as JSON values."""

    @classmethod
    @abstractmethod
    def from_settings(cls: type[Model], settings: dict[str, Any]) -> Model: ...

    def architecture(self) -> str | None:
        """The name of the user's class that this model is built from, if there is one."""
        return None

    def edit(self) -> str | None:
        """How this model's arithmetic may differ from the one that we ship."""
        return self.architecture()

    def saved(self) -> Saved:
        """What a run stores. It refuses no layer that can be trained through, so that no run loses its result."""
        swapped = None if (rebuilt := empty_like(self)) is None else swapped_layer(self, rebuilt)
        settings = json_only(self.settings())
        if lost := flat(self.settings()).keys() - flat(settings).keys():
            swapped = f"the option {min(lost)} is no number, string, list or dictionary"
        own = self.architecture(), dict(self.metadata), self.edit, swapped
        return Saved(self.kind, settings, stored_tensors(self), self.tokenizer, *own)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder. It may replace an earlier one, but never a run or another library's model."""
        folder = Path(folder).expanduser()
        if any(weight.is_meta or not weight.numel() for weight in self.parameters()):
            raise ValueError(
                "some weights are offloaded or partitioned; save after "
                "accelerate.hooks.remove_hook_from_submodules(model), or inside deepspeed.zero.GatheredParameters"
            )
        if layer := lossy_layer(self):
            raise ValueError(
                f"{layer}, which cannot be saved: only weight-only int8 can. Save the model before it is quantized, "
                "or after palm_flash.tasks.shared.quantization.dequantize(palm)"
            )
        saved, rebuilt = self.saved(), empty_like(self)
        if saved.swapped:
            raise ValueError(
                f"{saved.swapped}, which would not load back; undo or merge the change, make it in a subclass's "
                "__init__, or keep torch.save(model.state_dict()) for load()"
            )
        scales = {f"{name}.scale" for name in int8_names(saved.tensors)}
        if rebuilt is not None and (odd := (saved.tensors.keys() ^ rebuilt.state_dict().keys()) - scales):
            advice = f"to open {folder}, build the model as it is now and call its load()"
            warnings.warn(f"{min(odd)} was added or removed after the model was built; {advice}", stacklevel=2)
        check_replaceable(folder, self.tokenizer)
        with replacing(folder) as staging:
            write_model(staging, saved)

    @classmethod
    def from_pretrained(
        cls: type[Model],
        source: str | Path,
        *,
        dtype: torch.dtype | None = None,
        gamma: str | None = None,
        reward_lora_scope: str | None = "reward",
        **changes: Any,
    ) -> Model:
        """The model in a folder, a Hub repository or a palm-rlhf-pytorch file; on the CPU, in eval mode.

        Llama, Qwen3 and Cohere weights become fp32 unless `dtype` is given. `changes` override the settings. `gamma`
        ("gain" or "gain-1") and `reward_lora_scope` say how to read a palm-rlhf-pytorch file, where that is unclear.
        """
        model = cls._build(cls._read(source, changes, gamma, reward_lora_scope, dtype), source, changes)
        return model if dtype is None else model.to(dtype)

    @classmethod
    def outline(cls: type[Model], source: str | Path) -> Model:
        """`from_pretrained` on the meta device. A folder's weights are not read."""
        return cls._build(cls._read(source, {}, None, "reward", device="meta"), source, {}, "meta").to("meta")

    @classmethod
    def _build(cls: type[Model], saved: Saved, source: str | Path, changes: dict[str, Any], to: str = "cpu") -> Model:
        if not saved.config or saved.swapped:
            cause = f"was saved when {saved.swapped}" if saved.swapped else "holds weights and no settings"
            raise ValueError(f"{source} {cause}; build the model as it was, and call its load()")
        model = empty(cls, saved, source)
        if changes:
            model = empty(cls, replace(saved, config=building.changed(model.settings(), changes)), source)
        model._check_class(saved, source)
        make_int8(model, int8_names(saved.tensors))
        check_tensors(saved.tensors, model.state_dict(), _as_saved(source, saved))
        if to != "meta" and building.holds_unsaved_tensors(model):
            model = building.for_real(cls, model.settings())
            make_int8(model, int8_names(saved.tensors))
        building.assign(
            model, {key: tensor.to(to, copy=not saved.owns_tensors) for key, tensor in saved.tensors.items()}
        )
        model._set_tokenizer(saved.tokenizer)
        model.metadata = saved.metadata
        return model.eval()

    def load(self, path: str | Path, *, gamma: str | None = None, reward_lora_scope: str | None = "reward") -> None:
        """Take the weights of anything that `from_pretrained` reads, or of `torch.save(model.state_dict())`.

        The model keeps its device, dtype and mode. If it could not give the saved model's outputs, nothing changes
        and the error names the arguments to build it with.
        """
        own = flat(json_only(self.settings()))
        saved = self._read(path, own, gamma, reward_lora_scope)
        settings = empty(type(self), saved, path).settings() if saved.config else {}
        theirs = flat(settings) if saved.config else own
        if differing := [name for name in theirs | own if name not in FREE and theirs.get(name) != own.get(name)]:
            needed = (f"{name}={theirs[name]!r}" if name in theirs else f"the default {name}" for name in differing)
            raise ValueError(f"to load {path}, build the model with {', '.join(needed)}, or use from_pretrained")
        if saved.config:
            self._check_class(saved, path)
        fill(self, saved.tensors, _as_saved(path, saved))
        for name in settings.keys() & LEARNED:
            setattr(self, name, settings[name])
        self._set_tokenizer(saved.tokenizer or self.tokenizer)
        self.metadata = saved.metadata if saved.config else self.metadata

    def _check_class(self, saved: Saved, source: str | Path) -> None:
        """A module's name depends on how it was started, so the classes' own names are compared."""
        names = saved.architecture, self.architecture()
        if len({name and name.rpartition(":")[2] for name in names}) > 1:
            theirs, ours = (name or "palm_flash:PaLM" for name in names)
            warnings.warn(f"{source} was saved from {theirs}, and is being loaded as {ours}", stacklevel=4)

    @classmethod
    def _read(
        cls, source: str | Path, given: dict[str, Any], gamma: str | None, scope: str | None,
        dtype: torch.dtype | None = None, device: str = "cpu",
    ) -> Saved:  # fmt: skip
        """What `source` holds. For a bare state dict of ours, the config is empty."""
        path = locate(source)
        if path.is_dir():
            saved = read_foreign(path, dtype or torch.float32, device) if is_foreign(path) else read_model(path)
        else:
            tensors = read_state_dict(path)
            if is_peer(tensors):
                check_dtypes(tensors, source)
                saved = from_peer(tensors, given, gamma, scope)
            elif tensors.keys() & {"token_emb.weight", "palm.token_emb.weight"}:
                saved = Saved("palm" if "token_emb.weight" in tensors else "reward", {}, tensors)
            else:
                raise ValueError(f"{source} holds no PaLM or RewardModel of palm-flash or palm-rlhf-pytorch")
        if saved.kind != cls.kind:
            raise ValueError(
                f"{source} holds a {CLASS_NAMES[saved.kind]}, and a {CLASS_NAMES[cls.kind]} is needed here"
            )
        check_scales(saved.tensors, source)
        return saved

    def _set_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        for module in self.modules():
            if isinstance(module, Pretrained):
                module.tokenizer = tokenizer


def _as_saved(source: str | Path, saved: Saved) -> str:
    """`source`, for an error about its tensors, of which another class is a likely cause."""
    return f"{source} (saved from {saved.architecture})" if saved.architecture else str(source)

"""Building a model from its settings, with no memory for its weights, so that absurd sizes cost nothing."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from beartype.roar import BeartypeException
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from palm_flash.checkpoint.folder import Saved
from palm_flash.layers.config import ABLATIONS
from palm_flash.runtime.modules import own_class


def empty(kind: Any, saved: Saved, source: str | Path) -> Any:
    """The model of class `kind` that `saved` would fill."""
    try:
        settings = flat(saved.config)
        depth, scopes = settings["depth"], settings["finetune_scopes"]
        if isinstance(depth, int) and depth * (1 + len(scopes)) > len(saved.tensors):
            raise ValueError("depth and finetune_scopes ask for more layers than there are tensors")
        try:
            return _on_meta(kind, saved.config)
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
            return for_real(kind, saved.config)  # the user's constructor reads a tensor's values
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, BeartypeException) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        origin = f" (saved from {saved.architecture})" if saved.architecture else ""
        raise ValueError(f"the settings for {source}{origin} are invalid: {reason}") from error


def empty_like(model: Any) -> nn.Module | None:
    """What `from_pretrained` would fill, if `model` were saved and loaded as its own class."""
    kind: Any = own_class(model)
    try:
        return _on_meta(
            kind.with_palm_class(own_class(model.palm)) if model.kind == "reward" else kind, model.settings()
        )
    except Exception:  # a subclass's constructor may need other arguments, or real tensors
        return None


def for_real(kind: Any, settings: dict[str, Any]) -> Any:
    with torch.random.fork_rng([]), torch.device("cpu"):
        return kind.from_settings(settings)


def assign(model: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """Make `tensors` the model's own. Weights that its constructor tied stay tied."""
    firsts: dict[int, str] = {}
    ties = {
        name: firsts.setdefault(id(weight), name) for name, weight in model.named_parameters(remove_duplicate=False)
    }
    model.load_state_dict(tensors, assign=True)
    for name, first in ties.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def holds_unsaved_tensors(model: nn.Module) -> bool:
    """Whether its constructor made a tensor that no file holds: a buffer that is not persistent, or an attribute."""
    attributes = [vars(module) | {"_parameters": None, "_buffers": None} for module in model.modules()]
    is_unsaved = dict(model.named_buffers()).keys() - model.state_dict().keys()
    return bool(is_unsaved) or any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(attributes))


def own_arguments(kind: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a PaLM subclass's constructor that are no part of its config, and are not at their defaults."""
    parameters = inspect.signature(kind.__init__).parameters
    given = kwargs | dict(zip(list(parameters)[1:], args))
    known = {"finetune_scopes", *(field.name for field in fields(kind.config_class))}
    known |= {name for name in given.keys() & parameters if given[name] is parameters[name].default}
    return {name: value for name, value in given.items() if name not in known}


def with_tuples(config_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with a tuple wherever the config asks for one. JSON gives them back as lists."""
    tuples = {field.name for field in fields(config_class) if "tuple" in str(field.type).lower()}
    return settings | {name: tuple(settings[name]) for name in tuples if isinstance(settings.get(name), list)}


def json_only(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` without the values that config.json cannot hold."""
    kept = {name: json_only(value) if name == "palm" else value for name, value in settings.items()}
    return {name: value for name, value in kept.items() if _is_json(value)}


def flat(settings: dict[str, Any]) -> dict[str, Any]:
    """A reward model's settings together with its PaLM's."""
    return settings.get("palm", {}) | {name: value for name, value in settings.items() if name != "palm"}


def changed(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if unknown := changes.keys() - {*flat(settings), *ABLATIONS}:
        raise ValueError(
            f"no setting {min(unknown)!r}; choose from {', '.join(flat(settings) | dict.fromkeys(ABLATIONS))}"
        )
    if "palm" not in settings:
        return settings | changes
    inner = {name: changes[name] for name in changes.keys() - settings.keys()}
    return {name: changes.get(name, value) for name, value in settings.items()} | {"palm": settings["palm"] | inner}


def _is_json(value: Any) -> bool:
    """Whether `value` comes back from config.json as it is, but for tuples as lists."""
    if isinstance(value, dict):
        return all(type(key) is str and _is_json(each) for key, each in value.items())
    return all(map(_is_json, value)) if type(value) in (list, tuple) else isinstance(value, int | float | str | None)


def _on_meta(kind: Any, settings: dict[str, Any]) -> Any:
    with torch.device("meta"), _SkipInit():
        return kind.from_settings(settings)


class _SkipInit(TorchFunctionMode):
    """Drawing random numbers on the meta device imports PyTorch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.normal_ else func(*args, **kwargs or {})

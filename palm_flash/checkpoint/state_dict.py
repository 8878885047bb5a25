"""Bare state dicts, as `torch.save(model.state_dict())` writes them: tensors by name, and no settings."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from palm_flash.checkpoint.folder import int8_names, read_tensors

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LARGEST_WEIGHT = 1e6  # trained weights are of order 1; from here on, products overflow
DIVERGED = "use an earlier checkpoint, or train again with a lower learning rate"
# What decides the presence and shape of each tensor. A wrong depth also upsets the later rows, hence the order.
DECIDED_BY = {
    "token_emb": "num_tokens or dim",
    "output_emb": "tie_embeddings",
    ".norm.weight": "depth",
    "ff_norm": "parallel_block",
    "proj_": "heads, dim_head or ff_mult, and kv_heads or ff_dim",
    ".ff_": "ff_mult or ff_dim",
    "qk_gain": "qk_rmsnorm",
    "finetune_modules": "finetune_scopes, use_lora or lora_r",
    "head.": "num_binned_output",
    "": "what wrote the file",
}


def plain_key(key: str) -> str:
    """`key` without what `torch.compile` and DistributedDataParallel add to it."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def read_state_dict(path: Path) -> dict[str, Tensor]:
    if path.suffix.lower() in (".gguf", ".json"):
        raise ValueError(f"a model is not read from a {path.suffix} file such as {path}; give the model's folder")
    if path.suffix == ".safetensors":
        loaded = {key: tensor.clone() for key, tensor in read_tensors(path).items()}
    else:
        with path.open("rb") as file:
            try:
                loaded = torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:  # an unpickler that is fed other bytes can raise anything
                reason = re.split(r"\. |\n", str(error))[0][:100]
                raise ValueError(
                    f"{path} is damaged, or holds more than tensors ({type(error).__name__}: {reason!r}); "
                    "give a whole file from torch.save(model.state_dict())"
                ) from error
    if not isinstance(loaded, dict) or not all(isinstance(k, str) and _is_dense(t) for k, t in loaded.items()):
        raise ValueError(f"{path} is not a state dict; give a file from torch.save(model.state_dict())")
    return {plain_key(key): tensor.detach() for key, tensor in loaded.items()}


def as_floats(tensors: dict[str, Tensor], keep: Iterable[str] = ()) -> dict[str, Tensor]:
    """`tensors` with the matrix that each int8 layer stands for, unless it is one to `keep`."""
    tensors = dict(tensors)
    for name in set(int8_names(tensors)) - set(keep):
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] * tensors.pop(f"{name}.scale").float()[:, None]
    return tensors


def check_finite(tensors: dict[str, Tensor], source: str | Path) -> None:
    for key, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.numel():
            largest = torch.stack(tensor.detach().aminmax()).abs().max().item()
            if not largest < LARGEST_WEIGHT:
                raise ValueError(f"{source} has diverged: {key!r} holds {largest:.3g}; {DIVERGED}")


def check_dtypes(tensors: dict[str, Tensor], source: str | Path) -> None:
    for key, tensor in tensors.items():
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{source} holds {key!r} as {tensor.dtype}; weights must be floats of 16, 32 or 64 bits")


def check_scales(tensors: dict[str, Tensor], source: str | Path) -> None:
    for name in int8_names(tensors):
        weight, scale = tensors[f"{name}.weight"], tensors.get(f"{name}.scale")
        fits = scale is not None and scale.dtype in DTYPES and weight.ndim == 2 and scale.shape == weight.shape[:1]
        if scale is None or not fits or not (scale.is_meta or (scale.isfinite() & (scale >= 0)).all()):
            raise ValueError(f"{source} lacks a valid '{name}.scale' for each int8 row; quantize the model again")


def check_tensors(tensors: dict[str, Tensor], model: dict[str, Tensor], source: str | Path) -> None:
    """Raise unless `tensors` can fill `model`. Any float can stand for another."""
    check_dtypes({key: t for key, t in tensors.items() if key in model and t.dtype != model[key].dtype}, source)
    check_shapes(tensors, model, source)


def check_shapes(tensors: dict[str, Tensor], model: dict[str, Tensor], source: str | Path) -> None:
    """Raise unless `tensors` has exactly the keys and shapes of `model`."""
    found, needed = ({key: tuple(t.shape) for key, t in side.items()} for side in (tensors, model))
    wrong = [key for key in needed | found if found.get(key) != needed.get(key)]
    for part, arguments in DECIDED_BY.items():
        for key in wrong:
            if part in key:
                raise ValueError(
                    f"{key!r} is {found.get(key, 'absent')} in {source} and {needed.get(key, 'absent')} in the model; "
                    f"check {arguments}"
                )


def _is_dense(value: object) -> bool:
    """A few bytes of pickle can also describe a sparse, meta or broadcast tensor of any size."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_nested:
        return False
    return value.nbytes <= value.untyped_storage().nbytes()

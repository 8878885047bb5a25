"""State dicts of `palm-rlhf-pytorch`, turned into ours. The model's sizes follow from the tensors' shapes."""

import re
import sys
from typing import Any

import torch
from torch import Tensor

from palm_flash.checkpoint.folder import Saved

XPOS_BASE = 512  # every causal model of that package uses xpos, and this is its default
# Its `gamma` was the gain of a norm up to version 0.2.3, and is the gain minus 1 since, under the same key.
GAMMA_TO_GAIN = {"gain": 0, "gain-1": 1}


def is_peer(tensors: dict[str, Tensor]) -> bool:
    return "norm.gamma" in tensors or "palm.norm.gamma" in tensors


def from_peer(
    tensors: dict[str, Tensor], given: dict[str, Any], gamma: str | None, reward_lora_scope: str | None
) -> Saved:
    """Convert a PaLM or a reward model. `given` may hold the settings that the file does not record."""
    if gamma not in (None, *GAMMA_TO_GAIN):
        raise ValueError(f"gamma must be 'gain' or 'gain-1', not {gamma!r}")
    rest = {key.removeprefix("palm."): tensor for key, tensor in tensors.items()}
    config, weights = _palm(rest, gamma)
    causal = given.get("causal", True)
    xpos = (given.get("rotary_xpos_scale_base") or XPOS_BASE) if causal else None
    config |= {"causal": causal, "rotary_xpos_scale_base": xpos, "default_scope": None}
    saved = Saved("palm", config, weights)
    if "palm.norm.gamma" in tensors:
        saved = _reward(saved, rest, reward_lora_scope, given.get("bin_values"))
    if rest:
        raise ValueError(f"the file holds {next(iter(rest))!r}, which no palm-rlhf-pytorch model has; remove it")
    return saved


def _palm(rest: dict[str, Tensor], gamma: str | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The sizes and weights of the PaLM in `rest`, whose tensors are removed from it."""
    embedding = _take(rest, "token_emb.weight", None, None)
    num_tokens, dim = embedding.shape
    if not torch.equal(_take(rest, "to_logits.weight", num_tokens, dim).nan_to_num(), embedding.nan_to_num()):
        raise ValueError("the file's to_logits differs from its token_emb, and PaLM ties them; it cannot be loaded")
    depth = max(sum(key.endswith(".fn.attn_out.weight") for key in rest), 1)
    dim_head = 2 * len(_peek(rest, "layers.0.fn.rotary_emb.inv_freq", None))
    heads = _peek(rest, "layers.0.fn.attn_out.weight", dim, None).shape[1] // dim_head
    ff_mult = _peek(rest, "layers.0.fn.ff_out.2.weight", dim, None).shape[1] // dim
    qk_rmsnorm = "layers.0.fn.q_scale" in rest
    blocks = [f"layers.{i}.fn." for i in range(depth)]
    gamma = gamma or _meaning_of_gamma(torch.cat([_peek(rest, block + "norm.gamma", dim) for block in blocks]))

    def gain(owner: str) -> Tensor:
        if _take(rest, owner + "norm.beta", dim).any():
            raise ValueError(f"the file's {owner}norm.beta is not zero, and PaLM has no biases; it cannot be loaded")
        return _take(rest, owner + "norm.gamma", dim) + GAMMA_TO_GAIN[gamma]

    weights = {"token_emb.weight": embedding, "norm.weight": gain("")}
    pairs = torch.arange(0, dim_head, 2) / dim_head
    for i, block in enumerate(blocks):
        for name, table in (("inv_freq", 10_000**-pairs), ("scale", (pairs + 0.4) / 1.4)):
            stored = _take(rest, f"{block}rotary_emb.{name}", dim_head // 2)
            if not torch.allclose(stored.float(), table, rtol=2**-7):  # a cast of the model rounds these too
                raise ValueError(f"the file's rotary_emb.{name} is not the standard table; it cannot be loaded")
        attn_out = _take(rest, block + "attn_out.weight", dim, heads * dim_head)
        ff_out = _take(rest, block + "ff_out.2.weight", dim, ff_mult * dim)
        weights[f"layers.{i}.norm.weight"] = gain(block)
        weights[f"layers.{i}.proj_in.weight"] = _take(rest, block + "fused_attn_ff_proj.weight", None, dim)
        weights[f"layers.{i}.proj_out.weight"] = torch.cat((attn_out, ff_out), dim=1)
        if qk_rmsnorm:  # it divides by the L2 norm, which is the root of D times the RMS
            scales = [_take(rest, block + name, dim_head) for name in ("q_scale", "k_scale")]
            weights[f"layers.{i}.qk_gain"] = torch.stack(scales) * dim_head**-0.5

    ranks = {}
    for key in list(rest):
        if match := re.fullmatch(r"finetune_modules\.([^.]+)\.(\d+)\.([0-3])\.([AB])", key):
            scope, layer, place, matrix = match.groups()
            ranks[scope] = _peek(rest, key, None, None).shape[1 if matrix == "A" else 0]
            weights[f"finetune_modules.{scope}.{layer}.{('q', 'k', 'v', 'out')[int(place)]}.{matrix}"] = rest.pop(key)
    sizes = {"num_tokens": num_tokens, "dim": dim, "depth": depth, "heads": heads, "dim_head": dim_head}
    return sizes | {"ff_mult": ff_mult, "qk_rmsnorm": qk_rmsnorm, "finetune_scopes": ranks}, weights


def _reward(palm: Saved, rest: dict[str, Tensor], scope: str | None, bin_values: Any) -> Saved:
    """It uses one LoRA scope at most. Any others were copied along with its PaLM, and are left out."""
    ranks, dim = palm.config["finetune_scopes"], palm.config["dim"]
    if ranks and scope is not None and scope not in ranks:
        raise ValueError(
            f"the file has no LoRA scope {scope!r}; pass reward_lora_scope as one of {list(ranks)}, "
            "or as None if the model had use_lora=False"
        )
    weights = {"palm." + key: t for key, t in palm.tensors.items() if not key.startswith("finetune_modules.")}
    for key, tensor in palm.tensors.items():
        if scope in ranks and key.startswith(prefix := f"finetune_modules.{scope}."):
            weights["palm.finetune_modules.reward." + key.removeprefix(prefix)] = tensor
    weights |= {name: _take(rest, name, 1, 1, dim)[0, 0] for name in ("prompt_embed", "response_embed")}
    if "to_pred.weight" in rest:
        weights["head.weight"] = _take(rest, "to_pred.weight", None, dim)
        weights["head.bias"] = _take(rest, "to_pred.bias", None)
    else:
        weights["head.weight"] = _take(rest, "to_pred.0.weight", 1, dim)
    config = {
        "palm": palm.config | {"finetune_scopes": {}},
        "num_binned_output": len(weights.get("head.bias", ())),
        "use_lora": scope in ranks,
        "lora_r": ranks.get(scope, 8),
    }
    return Saved("reward", config | {"bin_values": bin_values, "offset": 0.0, "scale": 1.0}, weights)


def _meaning_of_gamma(values: Tensor) -> str:
    """Gains start at 1 and most stay near it, so the median tells which of the two is stored."""
    median = values.float().median().item()
    if not (median < 0.25 or median > 0.75):
        raise ValueError(
            f"the file's norms have a median gamma of {median:.2f}, which could be the gain or the gain minus 1; "
            "pass gamma='gain' if palm-rlhf-pytorch 0.2.3 or older wrote it, else gamma='gain-1'"
        )
    gamma = "gain" if median > 0.75 else "gain-1"
    print(f"Reading a palm-rlhf-pytorch file with gamma={gamma!r}, as its median is {median:.2f}", file=sys.stderr)
    return gamma


def _peek(rest: dict[str, Tensor], key: str, *shape: int | None) -> Tensor:
    """The tensor `key`, which must have `shape`. None stands for any size but 0."""
    if key not in rest:
        raise ValueError(f"the file lacks {key!r}, so it is not a whole palm-rlhf-pytorch model")
    found = tuple(rest[key].shape)
    if len(found) != len(shape) or 0 in found or any(size not in (None, n) for size, n in zip(shape, found)):
        raise ValueError(f"the file's {key!r} has shape {found}, which does not fit its other tensors")
    return rest[key]


def _take(rest: dict[str, Tensor], key: str, *shape: int | None) -> Tensor:
    _peek(rest, key, *shape)
    return rest.pop(key)

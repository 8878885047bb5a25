"""A model's weights as other libraries hold them: a matrix for each projection, in fp32, with LoRA merged.

Those libraries' parallel blocks normalise queries and keys with a LayerNorm, which subtracts the mean, where ours is an
RMS norm. So each head x is written as [x, -x]: its mean is 0 and its variance is the mean square of x. A gain of 0 then
removes the second half again.
"""

from dataclasses import fields

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from palm_flash.checkpoint.folder import Saved
from palm_flash.checkpoint.state_dict import as_floats, check_finite
from palm_flash.layers.config import PaLMConfig

# Each of these must have the given value, and why.
REQUIRED = {"causal": (True, "is causal"), "rotary_xpos_scale_base": (None, "has no xpos")}
QK_FACTOR = 16  # on queries and keys that are about to be normalised, which makes the norm's epsilon negligible
GAIN_FACTOR = 2**0.5  # on the queries' gain: scores are divided by the root of the doubled head size
# The parts that each of our modules joins. Those of `proj_out` stand side by side, and the others one below the other.
OUTER = {"token_emb": "embedding", "norm": "last_norm", "output_emb": "head"}
PARALLEL = {"norm": ["norm"], "proj_in": ["q", "k", "v", "up", "gate"], "proj_out": ["out", "down"]}
SERIAL = {"norm": ["norm"], "proj_in": ["q", "k", "v"], "proj_out": ["out"]}
SERIAL |= {"ff_norm": ["ff_norm"], "ff_in": ["up", "gate"], "ff_out": ["down"]}

Parts = dict[str, Tensor]  # by the names in `families.WEIGHTS`


def split(saved: Saved) -> tuple[PaLMConfig, Parts, list[Parts]]:
    """The config, the weights outside the blocks, and each block's; or an error if other code would not be the same.

    The embedding and the head are multiplied by `embed_scale`, so the caller has to divide the logits by it.
    """
    if saved.kind != "palm":
        raise ValueError("a reward model cannot be exported; give a PaLM")
    config = PaLMConfig(**{f.name: saved.config[f.name] for f in fields(PaLMConfig) if f.name in saved.config})
    for name, (value, reason) in REQUIRED.items():
        if (found := getattr(config, name)) != value:
            raise ValueError(f"a model with {name}={found} cannot be exported: the model written {reason}")
    check_finite(saved.tensors, "the model")
    if edit := saved.swapped or saved.edit():
        raise ValueError(f"this model cannot be exported, since other libraries would not run its own code: {edit}")
    ours = as_floats({key: tensor.detach().cpu() for key, tensor in saved.tensors.items()})
    ours = {key.removesuffix(".weight"): tensor.float() for key, tensor in ours.items()}
    widths = dict(zip(PARALLEL["proj_in"], config.parts), out=config.attn_width, down=config.ff_width)

    blocks, scope = [], saved.config["default_scope"]
    for i in range(config.depth):
        block: Parts = {}
        for module, parts in modules_of(config).items():
            whole, side = ours[f"layers.{i}.{module}"], int(module == "proj_out")
            block |= zip(parts, whole.split([widths[part] for part in parts], side) if parts[1:] else [whole])
        for name in ("q", "k", "v", "out") if scope is not None else ():
            lora = f"finetune_modules.{scope}.{i}.{name}"
            block[name] = block[name] + (ours[f"{lora}.A"] @ ours[f"{lora}.B"]).T
        if config.qk_rmsnorm:
            gains = ours[f"layers.{i}.qk_gain"]
            block = (
                _doubled(block, gains) if config.parallel_block else block | {"q_norm": gains[0], "k_norm": gains[1]}
            )
        blocks.append(block)
    outer = {part: ours[module] * config.embed_scale for module, part in OUTER.items() if module in ours}
    return config, outer | {"last_norm": ours["norm"]}, blocks


def modules_of(config: PaLMConfig) -> dict[str, list[str]]:
    return PARALLEL if config.parallel_block else SERIAL


def joined(block: Parts, config: PaLMConfig) -> dict[str, Tensor]:
    """The tensors of one of our blocks: what `split` does, undone."""
    own = {}
    if config.qk_rmsnorm and config.parallel_block:
        block, own["qk_gain"] = _halved(block, config.dim_head)
    elif config.qk_rmsnorm:
        own["qk_gain"] = torch.stack((block["q_norm"], block["k_norm"]))
    for module, parts in modules_of(config).items():
        own[f"{module}.weight"] = torch.cat([block[part] for part in parts], int(module == "proj_out"))
    return own


def interleaved(block: Parts, size: int, undo: bool = False) -> Parts:
    """The block for a library that turns channel 2j with 2j + 1, where we turn j with j + `size` / 2."""
    pattern = "(h d two) -> (h two d)" if undo else "(h two d) -> (h d two)"

    def order(count: int) -> Tensor:
        return rearrange(torch.arange(count), pattern, two=2, d=size // 2)

    matrices = {name: block[name][order(len(block[name]))] for name in "qk"}
    gains = {name: block[name][..., order(block[name].shape[-1])] for name in block.keys() & {"q_norm", "k_norm"}}
    return block | matrices | gains


def _doubled(block: Parts, qk_gain: Tensor) -> Parts:
    """The block with heads of twice the size, on which a LayerNorm does what our RMS norm does."""
    size = qk_gain.shape[1]

    def widened(matrix: Tensor, second: int) -> Tensor:
        heads = _heads(matrix, size)
        return torch.cat((heads, second * heads), dim=1).flatten(0, 1)

    q_norm, k_norm = F.pad(qk_gain, (0, size))
    gains = {"q_norm": (q_norm * GAIN_FACTOR).repeat(len(block["q"]) // size, 1)}
    gains["k_norm"] = k_norm.repeat(len(block["k"]) // size, 1)
    matrices = {name: widened(block[name] * QK_FACTOR, -1) for name in "qk"}
    return block | gains | matrices | {"v": widened(block["v"], 0), "out": widened(block["out"].T, 0).T}


def _halved(block: Parts, size: int) -> tuple[Parts, Tensor]:
    """The arguments from which `_doubled` makes `block`."""
    qk_gain = torch.stack((block["q_norm"][0] / GAIN_FACTOR, block["k_norm"][0]))[:, :size]
    firsts = {name: _heads(block[name], 2 * size)[:, :size].flatten(0, 1) for name in "qkv"}
    single = block | {"q": firsts["q"] / QK_FACTOR, "k": firsts["k"] / QK_FACTOR, "v": firsts["v"]}
    single["out"] = _heads(block["out"].T, 2 * size)[:, :size].flatten(0, 1).T
    again = {} if qk_gain.is_meta else _doubled(single, qk_gain)
    if not all(t.shape == block[name].shape and torch.allclose(t, block[name]) for name, t in again.items()):
        raise ValueError(
            "with use_qk_norm, its queries and keys were trained under a LayerNorm, which no RMS norm equals; "
            "if it is an export of ours, tune it with q_proj, k_proj, q_norm and k_norm frozen, or in palm-flash"
        )
    return single, qk_gain


def _heads(matrix: Tensor, size: int) -> Tensor:
    return rearrange(matrix, "(h d) c -> h d c", d=size)

"""Is a model the PaLM that we ship? A kernel reads weights and calls no module, so it would miss any change to one.

Each function returns the first difference that it finds, in words, or None. `source` answers for our own files.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from palm_flash.fast import source
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PaLMConfig
from palm_flash.layers.lora import Adapter, LoRA
from palm_flash.layers.norm import LayerNorm, RMSNorm
from palm_flash.layers.serial_block import SerialBlock
from palm_flash.runtime.modules import has_hooks, is_sharded, own_class
from palm_flash.runtime.quantized import Int8Linear

if TYPE_CHECKING:
    from palm_flash.palm import PaLM

# A stage is a norm and two products, whose result is added to the stream. A parallel block has the first alone.
STAGES = (("norm", "proj_in", "proj_out"), ("ff_norm", "ff_in", "ff_out"))


def stages(block: Any) -> list[tuple[Any, ...]]:
    """Each norm of an unedited block, with the two linear layers that follow it."""
    layers = block._modules
    return [(layers[norm], layers[first], layers[second]) for norm, first, second in STAGES if norm in layers]


def stage_widths(config: PaLMConfig) -> list[tuple[int, int]]:
    """For each stage, how many values its first product makes, and how many its second reads."""
    qkv, HD, F = sum(config.parts[:3]), config.attn_width, config.ff_width
    return [(qkv + 2 * F, HD + F)] if config.parallel_block else [(qkv, HD), (2 * F, F)]


def projection_names(block: nn.Module) -> tuple[str, ...]:
    return STAGES[0][1:] + STAGES[1][1:] * isinstance(block, SerialBlock)


def linears(block: Any) -> list[Any]:
    return [block._modules[name] for name in projection_names(block)]


def model_edit(palm: "PaLM", int8: bool = False) -> str | None:
    """Of anything between the tokens and the logits. With `int8`, a layer that the decode kernels can read is none."""
    config = palm.config
    return (
        forward_edit(palm)
        or overridden(palm, "hidden_states", "adapters", "next_logits")
        or (None if len(palm.layers) == config.depth else "blocks were added or removed")
        or blocks_edit(palm, int8)
        or source.edit("the hidden states")
        or head_edit(palm)
        or norm_edit(palm.norm, config)
        or _first(adapter_edit(adapter) for scope in palm.finetune_modules.values() for adapter in scope)
    )


def forward_edit(palm: "PaLM") -> str | None:
    """Of what a call of the model does around its hidden states, logits and loss."""
    hook = "the model has a hook" if has_hooks(palm) else None
    return overridden(palm, "forward", "__call__", "checked") or hook or source.edit("PaLM.forward")


def head_edit(palm: "PaLM") -> str | None:
    shape = palm.config.num_tokens, palm.config.dim
    edit = overridden(palm, "output_layer", "head_weight", "logits") or leaf_edit(palm.token_emb, nn.Embedding, shape)
    if not (edit or palm.config.tie_embeddings):
        edit = leaf_edit(palm.output_emb, nn.Embedding, shape)
    return edit or source.edit("the logits")


def loss_edit(palm: "PaLM") -> str | None:
    return overridden(palm, "cross_entropy") or source.edit("the loss")


def blocks_edit(palm: "PaLM", int8: bool = False) -> str | None:
    """A sharded block's weights are whole only while it is called, so they are looked at then."""
    config = palm.config
    edit = block_code_edit(config) or _first(block_edit(block, config) for block in palm.layers)
    return edit or _first(weights_edit(block, config, int8) for block in palm.layers if not is_sharded(block))


def block_code_edit(config: PaLMConfig) -> str | None:
    """Of what all blocks share: their source, and the widths that the config works out."""
    for name in source.DERIVED:
        if getattr(type(config), name, None) is not getattr(PaLMConfig, name):
            return f"{type(config).__name__} has its own {name}"
    return source.edit("the blocks")


def block_edit(block: Any, config: PaLMConfig) -> str | None:
    """Of a block itself. `weights_edit` looks at its layers."""
    kind, names = (ParallelBlock, STAGES[0]) if config.parallel_block else (SerialBlock, STAGES[0] + STAGES[1])
    if edit := _change(block, kind, {*names, *["qk_gain"] * config.qk_rmsnorm}):
        return edit
    if not config.parallel_block and (edit := overridden(block, "attend", "feed_forward")):
        return edit
    return None if block.config is config or block.config == config else "a block has its own config"


def weights_edit(block: Any, config: PaLMConfig, int8: bool = False) -> str | None:
    shapes = [shape for made, read in stage_widths(config) for shape in ((made, config.dim), (config.dim, read))]
    gain = block.qk_gain
    for linear, shape in zip(linears(block), shapes):
        kind = type(linear) if getattr(type(linear), "trains_in_fp8", False) else nn.Linear
        parts = int8_parts(linear) if int8 else None
        if not (parts and parts[0].shape == shape) and (edit := leaf_edit(linear, kind, shape)):
            return edit
    if gain is not None and not (gain.shape == (2, config.dim_head) and gain.is_contiguous()):
        return "a qk_gain has another shape or layout"
    return _first(norm_edit(norm, config) for norm, _, _ in stages(block))


def norm_edit(norm: Any, config: PaLMConfig) -> str | None:
    edit = leaf_edit(norm, RMSNorm if config.norm == "rms" else LayerNorm, (config.dim,))
    return edit or (None if norm.eps == config.norm_eps else "a norm has its own eps")


def adapter_edit(adapter: Any) -> str | None:
    if adapter is None:
        return None
    edit = None if type(adapter) is Adapter else f"{type(adapter).__name__} stands in place of Adapter"
    return edit or _first(_change(lora, LoRA, {"A", "B"}) for lora in adapter.children())


def leaf_edit(layer: Any, kind: type, shape: tuple[int, ...]) -> str | None:
    """Of a layer that has a weight and nothing else."""
    if edit := _change(layer, kind, {"weight"}):
        return edit
    weight = layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_floating_point():
        return f"the {kind.__name__}'s weight is a {type(layer.weight).__name__}"
    if weight.shape != shape or (len(shape) == 1 and not weight.is_contiguous()):
        return f"the {kind.__name__} has another shape or layout"
    if kind is nn.Embedding and (layer.padding_idx is not None or layer.max_norm or layer.scale_grad_by_freq):
        return "the Embedding has options"
    return None


def int8_parts(layer: Any) -> tuple[Tensor, Tensor] | None:
    """The int8 matrix and its rows' scales, if that is all there is to a layer: ours, or torchao's weight-only one."""
    if type(layer) is Int8Linear:
        return None if _change(layer, Int8Linear, {"weight", "scale"}) else (layer.weight, layer.scale)
    weight: Any = getattr(layer, "weight", None)
    if type(weight).__name__ != "Int8Tensor" or _change(layer, nn.Linear, {"weight"}):
        return None
    extras = ("act_quant_kwargs", "act_pre_scale", "act_quant_scale")
    if any(getattr(weight, name, None) is not None for name in extras) or weight.scale.numel() != len(weight):
        return None
    zero_point = getattr(weight, "zero_point", None)
    if zero_point is not None and not hasattr(zero_point, "_is_zero"):
        zero_point._is_zero = not zero_point.any()  # noted, since looking waits for the GPU
    return (weight.qdata, weight.scale.view(-1)) if zero_point is None or zero_point._is_zero else None


def overridden(module: nn.Module, *methods: str) -> str | None:
    """The first of these methods that was written outside PyTorch's layers and this package."""
    for name in methods:
        home = getattr(getattr(type(module), name), "__globals__", {}).get("__name__", "")
        if name in vars(module) or not home.startswith(("palm_flash.", "torch.nn.modules.")):
            return f"{type(module).__name__} has its own {name}"
    return None


def _change(module: nn.Module, kind: type, parts: set[str]) -> str | None:
    name = type(module).__name__
    if type(module) is not kind and own_class(module) is not kind:
        return f"{name} stands in place of {kind.__name__}"
    if has_hooks(module):
        return f"the {name} has a hook"
    held = {key for key, part in (module._parameters | module._buffers | module._modules).items() if part is not None}
    if held != parts:
        return f"the {name} has {'no ' * (held < parts)}{min(held ^ parts)}"
    return overridden(module, "forward")


def _first(edits: Iterable[str | None]) -> str | None:
    return next(filter(None, edits), None)

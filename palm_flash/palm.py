"""PaLM (Chowdhery et al. 2022): a decoder of parallel blocks, with tied embeddings and no biases.

    tokens -> embedding -> depth x ParallelBlock -> LayerNorm -> logits, through the same embedding matrix

`layers/block.py` has the block. The three base classes add LoRA scopes, sampling, and saving.
"""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from beartype import beartype
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from palm_flash.attention import attend, ring_attention, shard_positions
from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.generation.mixin import Generating
from palm_flash.layers import fused, matvec
from palm_flash.layers.block import Attention, ParallelBlock
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import PRESETS, PaLMConfig
from palm_flash.layers.inputs import check_tokens, real_first, reorder
from palm_flash.layers.lora import LoRA
from palm_flash.layers.loss import summed_cross_entropy, token_logprobs
from palm_flash.layers.norm import LayerNorm, compute_dtype
from palm_flash.layers.rotary import rotary_table
from palm_flash.layers.scopes import Scoped


class PaLM(Scoped, Generating, Pretrained):
    """`PaLM(num_tokens=20000, dim=512, depth=12)`. The other options are the fields of `PaLMConfig`."""

    kind = "palm"
    _no_split_modules = ("ParallelBlock",)  # what Accelerate keeps on one device, and wraps for FSDP
    activation_checkpointing = False  # keep each block's input alone, and run the block again in the backward pass
    fixed_shapes = False  # a promise that batches come in few shapes, which lets attention use cuDNN

    @beartype
    def __init__(
        self,
        *,
        num_tokens: int,
        dim: int,
        depth: int,
        finetune_scopes: tuple[str, ...] | list[str] = (),
        **options: Any,
    ) -> None:
        super().__init__()
        self.config = config = PaLMConfig(num_tokens, dim, depth, **options)
        self.token_emb = nn.Embedding(num_tokens, dim)
        self.layers = nn.ModuleList(ParallelBlock(config) for _ in range(depth))
        self.norm = LayerNorm(dim)
        self.finetune_modules = nn.ModuleDict()
        self.reset_parameters()
        for scope in finetune_scopes:
            self.add_finetune_params(scope)

    @classmethod
    def from_preset(cls, name: str, **changes: Any) -> "PaLM":
        if name not in PRESETS:
            raise ValueError(f"no preset {name!r}; choose from {', '.join(PRESETS)}")
        return cls(**asdict(replace(PRESETS[name], **changes)))

    def reset_parameters(self, output_scale: float = 1.0) -> None:
        """Draw every weight anew. With `output_scale` 0, each block starts as the identity."""
        config = self.config
        nn.init.normal_(self.token_emb.weight, std=0.02 / config.embed_scale**0.5)
        nn.init.ones_(self.norm.weight)
        for block in self.layers:
            nn.init.ones_(block.norm.weight)
            nn.init.normal_(block.proj_in.weight, std=(3 * config.dim) ** -0.5)
            fan_in = block.proj_out.in_features * config.depth
            nn.init.normal_(block.proj_out.weight, std=output_scale * (3 * fan_in) ** -0.5)
            if block.qk_gain is not None:
                nn.init.ones_(block.qk_gain)
        for module in self.finetune_modules.modules():
            if isinstance(module, LoRA):
                module.reset_parameters()

    def forward(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        return_loss: bool = False,
        return_only_embedding: bool = False,
        return_logits_with_embedding: bool = False,
        extra_embed: Tensor | None = None,
        finetune_scope: str | None = None,
        disable_lora: bool = False,
        cache: KVCache | None = None,
    ) -> Any:
        """Logits (B, T, V) for tokens (B, T), or the mean next-token loss. `mask` is True at real tokens.

        Padding may stand anywhere: a row gives what its real tokens alone would, and results at padding mean nothing.
        """
        tokens, mask = self.checked(tokens, mask, return_loss)
        options: dict[str, Any] = {"finetune_scope": finetune_scope, "disable_lora": disable_lora, "cache": cache}
        if return_loss:
            total, count = self.summed_loss(tokens, mask, extra_embed=extra_embed, **options)
            return total / count.clamp(min=1)
        hidden = self.hidden_states(tokens, mask, extra_embed=extra_embed, **options)
        if return_only_embedding:
            return hidden
        return (self.logits(hidden), hidden) if return_logits_with_embedding else self.logits(hidden)

    def hidden_states(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        *,
        extra_embed: Tensor | None = None,
        finetune_scope: str | None = None,
        disable_lora: bool = False,
        cache: KVCache | None = None,
        ring: "torch.distributed.ProcessGroup | None" = None,
    ) -> Tensor:
        """The normed output (B, T, C) of the last block. Unlike `forward`, it trusts the token ids.

        With `ring`, the tokens are this process's `shard_sequence` of rows that the group shares.
        """
        config = self.config
        x = fused.embed(self.token_emb, tokens, config)  # token_emb(tokens) x embed_scale
        dtype = compute_dtype(x, x.device)
        x = (x if extra_embed is None else x + extra_embed).to(dtype)
        x = nn.functional.dropout(x, config.residual_dropout, self.training)

        order = None
        if mask is not None:  # move the padding to the right, where a causal model needs no mask to ignore it
            order = real_first(mask)
            x, mask = reorder(x, order), mask.gather(1, order)
        key_mask = None if config.causal else mask

        if ring is not None:
            if mask is not None or cache is not None or (config.attn_dropout and self.training):
                raise ValueError("a ring takes no mask, cache or attention dropout; pad on the right, or use no ring")
            span = x.shape[1] * ring.size()
            positions = shard_positions(span, group=ring, device=x.device)
        elif cache is None:
            positions, span = torch.arange(x.shape[1], device=x.device), x.shape[1]
        elif config.causal:
            positions, span = cache.advance(tokens, mask), cache.capacity
            key_mask = cache.mask if cache.used > x.shape[1] else None
        else:
            raise ValueError("a cache needs a causal model, and this one was built with causal=False")
        rotary = rotary_table(config, positions, span, dtype)

        attention: Attention = partial(
            attend,
            causal=config.causal,
            mask=key_mask,
            dropout=config.attn_dropout if self.training else 0.0,
            backend=config.attn_backend if config.flash_attn else "reference",
            fixed_shapes=self.fixed_shapes and cache is None,
        )
        if ring is not None:
            attention = partial(
                ring_attention, causal=config.causal, group=ring, fixed_shapes=self.fixed_shapes, compare_ranks=False
            )
        recompute = self.activation_checkpointing and torch.is_grad_enabled() and cache is None
        for i, (block, adapter) in enumerate(zip(self.layers, self.adapters(finetune_scope, disable_lora))):
            run: Callable[..., Tensor] = partial(_recomputed, block) if recompute else block
            x = run(x, rotary, attention if cache is None else cache.behind(attention, i), adapter)
        x = fused.norm(self.norm, x, config)
        return x if order is None else reorder(x, order.argsort(dim=1))

    def head_weight(self) -> Tensor:
        """The embedding matrix (V, C). An offloaded one shows as meta, and is loaded only while its layer is called."""
        weight = self.token_emb.weight
        return self.token_emb(torch.arange(len(weight))) if weight.is_meta else weight

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.head_weight()
        hidden, weight = hidden.to(compute_dtype(weight, hidden.device)), weight.to(hidden.device)
        return matvec.product(hidden, weight) if matvec.suits(hidden, weight) else nn.functional.linear(hidden, weight)

    def next_logits(self, tokens: Tensor, mask: Tensor | None, cache: KVCache, **lora: Any) -> Tensor:
        """The logits (B, V) that follow each row's last real token."""
        hidden = self.hidden_states(tokens, mask, cache=cache, **lora)
        last = hidden[:, -1] if mask is None else reorder(hidden, mask.cumsum(dim=1).argmax(dim=1, keepdim=True))[:, 0]
        return self.logits(last)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and each position's entropy; 0 where the target is negative."""
        return token_logprobs(hidden, self.head_weight(), targets, temperature)

    def summed_loss(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        """The next-token loss summed over real tokens, and how many they are."""
        if tokens.shape[1] < 2:
            raise ValueError(f"a next-token loss needs at least 2 tokens in a row, not {tokens.shape[1]}")
        if not self.config.causal:
            warnings.warn("a non-causal model sees the tokens it is asked to predict", stacklevel=1)
        if (extra := options.get("extra_embed")) is not None:
            extra = extra.expand(*tokens.shape, self.config.dim)
            options["extra_embed"] = (extra if mask is None else reorder(extra, real_first(mask)))[:, :-1]
        if mask is not None:
            order = real_first(mask)
            tokens, mask = tokens.gather(1, order), mask.gather(1, order)
        counts = tokens[:, 1:] != self.config.cross_entropy_ignore_index
        counts = counts if mask is None else counts & mask[:, 1:]
        hidden = self.hidden_states(tokens[:, :-1], None if mask is None else mask[:, 1:], **options)
        targets = tokens[:, 1:].where(counts, -1).to(hidden.device)
        return summed_cross_entropy(hidden, self.head_weight(), targets, self.config.z_loss), counts.sum()

    def checked(self, tokens: Tensor, mask: Tensor | None, for_loss: bool = False) -> tuple[Tensor, Tensor | None]:
        """Valid tokens and their mask. Negative ids are padding in a non-causal model; so is a loss's ignore index."""
        padding, ignored = None, self.config.cross_entropy_ignore_index
        if not self.config.causal:
            padding = tokens < 0
        elif for_loss and ignored < 0 and tokens.dtype != torch.uint8:
            padding = tokens == ignored
        return check_tokens(tokens, mask, self.config.num_tokens, padding)

    def settings(self) -> dict[str, Any]:
        config = asdict(self.config) | {"attn_backend": "auto"}  # a back end is one machine's choice
        return config | {"finetune_scopes": self.scope_ranks(), "default_scope": self.default_scope}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "PaLM":
        options = dict(settings)
        ranks, default_scope = options.pop("finetune_scopes"), options.pop("default_scope")
        palm = cls(**options)
        for scope, rank in ranks.items():
            palm.add_finetune_params(scope, rank)
        palm.default_scope = default_scope
        palm.adapters()  # raises if that scope is not there
        return palm


def _recomputed(block: nn.Module, *inputs: Any) -> Tensor:
    # Accelerate unloads an offloaded weight when its layer returns, which a recomputation that stops early never does.
    with set_checkpoint_early_stop(False) if hasattr(block.proj_out, "_hf_hook") else nullcontext():
        return checkpoint(block, *inputs, use_reentrant=False)

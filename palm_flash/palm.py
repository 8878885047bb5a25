"""PaLM (Chowdhery et al. 2022): a decoder of parallel blocks, with tied embeddings and no biases.

    tokens -> embedding -> depth x ParallelBlock -> LayerNorm -> logits, through the same embedding matrix

This file and `layers/block.py` are the model, and an edit to either takes effect everywhere. `fast.choose` may run a
part on faster code, but only after checking that it gives what is written here.
The base classes add presets and LoRA scopes, sampling, and saving.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from palm_flash import fast
from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.generation.mixin import Generating
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.cache import KVCache
from palm_flash.layers.configured import Configured
from palm_flash.layers.dtypes import compute_dtype, widen
from palm_flash.layers.inputs import next_token_pairs
from palm_flash.layers.norm import LayerNorm
from palm_flash.layers.offload import embedding_matrix
from palm_flash.layers.rotary import rotary_table
from palm_flash.layers.sequences import Packing, arrange


class PaLM(Configured, Generating, Pretrained):
    """`PaLM(num_tokens=20000, dim=512, depth=12)`. `PaLMConfig` says what each option means."""

    kind = "palm"
    block_class: type[nn.Module] = ParallelBlock  # a subclass can name its own

    def __init__(
        self, *, num_tokens: int, dim: int, depth: int, finetune_scopes: Sequence[str] = (), **options: Any
    ) -> None:
        super().__init__()
        self.config = config = self.config_class(num_tokens=num_tokens, dim=dim, depth=depth, **options)
        self.token_emb = nn.Embedding(num_tokens, dim)
        self.layers = nn.ModuleList(self.block_class(config) for _ in range(depth))
        self.norm = LayerNorm(dim)
        self.finetune_modules = nn.ModuleDict()
        self.reset_parameters()
        self.add_scopes(finetune_scopes)

    def reset_parameters(self, output_scale: float = 1.0) -> None:
        """Draw every weight anew. With `output_scale` 0, each block starts as the identity."""
        nn.init.normal_(self.token_emb.weight, std=0.02 / self.config.embed_scale**0.5)
        self.norm.reset_parameters()
        for block in self.layers:
            if hasattr(block, "reset_parameters"):
                block.reset_parameters(output_scale)
        self.reset_adapters()

    def forward(
        self, tokens: Tensor, mask: Tensor | None = None, *,
        return_loss: bool = False, return_only_embedding: bool = False, return_logits_with_embedding: bool = False,
        extra_embed: Tensor | None = None, finetune_scope: str | None = None, disable_lora: bool = False,
        cache: KVCache | None = None,
    ) -> Any:  # fmt: skip
        """Logits (B, T, V) for tokens (B, T), or the mean next-token loss. `mask` is True at real tokens.

        Padding may stand anywhere: a row gives what its real tokens alone would, and results at padding mean nothing.
        """
        tokens, mask = self.checked(tokens, mask, return_loss)
        options: dict[str, Any] = {"finetune_scope": finetune_scope, "disable_lora": disable_lora, "cache": cache}
        if return_loss:
            total, count = self.summed_loss(tokens, mask, extra_embed=extra_embed, **options)
            loss, auxiliary = total / count.clamp(min=1), self.auxiliary_loss()
            return loss if auxiliary is None else loss + auxiliary
        hidden = self.hidden_states(tokens, mask, extra_embed=extra_embed, **options)
        if return_only_embedding:
            return hidden
        return (self.logits(hidden), hidden) if return_logits_with_embedding else self.logits(hidden)

    def hidden_states(
        self, tokens: Tensor, mask: Tensor | None = None, *,
        extra_embed: Tensor | None = None, finetune_scope: str | None = None, disable_lora: bool = False,
        cache: KVCache | None = None, ring: Any = None, packed: Packing | int | None = None,
    ) -> Tensor:  # fmt: skip
        """The normed output (B, T, C) of the last block. Unlike `forward`, it trusts the token ids."""
        config = self.config
        rows = arrange(self, tokens, mask, cache, ring, packed)  # where each token stands, and which it may read
        run = fast.choose(self, tokens, cache, packed is not None)  # run(layer, x) is layer(x)

        x = run(self.token_emb, rows.gather(tokens)) * config.embed_scale
        dtype = compute_dtype(x, x.device)
        if extra_embed is not None:
            x = x + rows.gather(extra_embed.expand(*tokens.shape, config.dim))
        x = F.dropout(x.to(dtype), config.residual_dropout, self.training)

        rotary = rotary_table(config, rows.positions, rows.span, dtype)
        for i, (block, adapter) in enumerate(zip(self.layers, self.adapters(finetune_scope, disable_lora))):
            x = run(block, x, rotary, rows.attention(i), adapter)
        return rows.scatter(run(self.norm, x))

    def head_weight(self) -> Tensor:
        """The output matrix (V, C), which is the embedding matrix."""
        return embedding_matrix(self.token_emb)

    def logits(self, hidden: Tensor) -> Tensor:
        weight = self.head_weight()
        return F.linear(hidden.to(compute_dtype(weight, hidden.device)), weight.to(hidden.device))

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The loss summed over targets (B, T), of which -1 is skipped. The z-loss keeps the logits near 0."""
        logits, targets = widen(self.logits(hidden)).flatten(0, 1), targets.flatten()
        loss = F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
        return loss + self.config.z_loss * logits.logsumexp(dim=-1).square().where(targets >= 0, 0).sum()

    def summed_loss(self, tokens: Tensor, mask: Tensor | None = None, **options: Any) -> tuple[Tensor, Tensor]:
        """The next-token loss summed over real tokens, and how many they are. `options` are `hidden_states`'."""
        inputs, targets = next_token_pairs(self.config, tokens, mask, options.pop("extra_embed", None))
        hidden = self.hidden_states(inputs.tokens, inputs.mask, extra_embed=inputs.extra_embed, **options)
        return fast.cross_entropy(self, hidden, targets.to(hidden.device)), (targets >= 0).sum()

    def auxiliary_loss(self) -> Tensor | None:
        """A subclass's own term for the latest forward pass. Training adds it once to the mean loss, in every stage."""
        return None

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each target's log-probability and each position's entropy; 0 where the target is negative."""
        return fast.logprobs(self, hidden, targets, temperature)

    def edit(self) -> str | None:
        """How this model differs from the PaLM that we ship, by a change to its modules or to our source."""
        return fast.source_edit(self)

"""PaLM (Chowdhery et al. 2022): a decoder of parallel blocks, with tied embeddings and no biases.

    tokens -> embedding -> depth x ParallelBlock -> LayerNorm -> logits, through the same embedding matrix

This file and `layers/block.py` are the model, and an edit to either takes effect everywhere: `fast` runs a part on
faster code only while that part is unedited. The class starts with the mathematics, and goes on to sampling, LoRA and
its settings. Its base class saves and loads it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from palm_flash import fast
from palm_flash.checkpoint import building
from palm_flash.checkpoint.pretrained import Pretrained
from palm_flash.fast import edits, source
from palm_flash.fast.decode.decoder import Weights, weights_of
from palm_flash.fast.graphed_loss import graphed_loss
from palm_flash.fast.outputs import Outputs, outputs_of
from palm_flash.fast.train.update import NO_STEP
from palm_flash.generation.call import device_of
from palm_flash.generation.generate import generate, stream
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.cache import KVCache
from palm_flash.layers.config import ABLATIONS, PRESETS, PaLMConfig
from palm_flash.layers.lora import Adapter, LoRA, merge_adapters, new_adapters
from palm_flash.layers.loss import next_token_pairs
from palm_flash.layers.norm import new_norm
from palm_flash.layers.rotary import rotary_table
from palm_flash.layers.sequences import Packing, arrange
from palm_flash.layers.serial_block import SerialBlock
from palm_flash.runtime.dtypes import compute_dtype, widen
from palm_flash.runtime.inputs import check_tokens, reorder
from palm_flash.runtime.memory import embedding_matrix
from palm_flash.runtime.modules import own_class

Model = TypeVar("Model", bound="PaLM")


class PaLM(Pretrained):
    """`PaLM(num_tokens=20000, dim=512, depth=12)`. Any other field of `PaLMConfig` can be given by name."""

    kind = "palm"
    config_class: type[PaLMConfig] = PaLMConfig  # a subclass's own fields become its options and flags, and are saved
    block_class: type[nn.Module] = ParallelBlock

    default_scope: str | None = None  # the LoRA scope of calls that name none; it is saved with the model
    activation_checkpointing = False  # keep each block's input alone, and run the block again in the backward pass
    fixed_shapes = False  # a promise that batches come in few shapes, which lets attention use cuDNN
    use_fast_paths = True  # False runs every layer as it is written, still with flash attention
    use_twins = True  # an earlier name of that switch. Either can turn it off
    step_options = NO_STEP  # set by our training step while it runs

    def __init__(
        self, *, num_tokens: int, dim: int, depth: int, finetune_scopes: Sequence[str] = (), **options: Any
    ) -> None:
        super().__init__()
        self.config = config = self.config_class(num_tokens=num_tokens, dim=dim, depth=depth, **options)
        self.token_emb = nn.Embedding(num_tokens, dim)
        self.layers: Any = nn.ModuleList(self._block_class()(config) for _ in range(depth))
        self.norm = new_norm(config)
        if not config.tie_embeddings:
            self.output_emb = nn.Embedding(num_tokens, dim)
        self.finetune_modules: Any = nn.ModuleDict()  # LoRA: for each scope, an Adapter for each block
        self.reset_parameters()
        if not isinstance(finetune_scopes, tuple | list):
            raise ValueError(f"finetune_scopes must be a tuple or list of names, not {finetune_scopes!r}")
        for scope in finetune_scopes:
            self.add_finetune_params(scope)

    def reset_parameters(self, output_scale: float = 1.0) -> None:
        """Draw every weight anew. With `output_scale` 0, each block starts as the identity."""
        nn.init.normal_(self.token_emb.weight, std=0.02 / self.config.embed_scale**0.5)
        if not self.config.tie_embeddings:
            nn.init.normal_(self.output_emb.weight, std=0.02)
        self.norm.reset_parameters()
        for block in self.layers:
            if hasattr(block, "reset_parameters"):
                block.reset_parameters(output_scale)
        for module in self.finetune_modules.modules():
            if isinstance(module, LoRA):
                module.reset_parameters()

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

        rotary = run(rotary_table, config, rows.positions, rows.span, dtype)
        for i, (block, adapter) in enumerate(zip(self.layers, self.adapters(finetune_scope, disable_lora))):
            x = run(block, x, rotary, rows.attention(i), adapter)
        return rows.scatter(run(self.norm, x))

    def output_layer(self) -> nn.Embedding:
        return self.token_emb if self.config.tie_embeddings else self.output_emb

    def head_weight(self) -> Tensor:
        """The output matrix (V, C). Unless it is untied, that is the embedding matrix."""
        return embedding_matrix(self.output_layer())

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

    def checked(self, tokens: Tensor, mask: Tensor | None, for_loss: bool = False) -> tuple[Tensor, Tensor | None]:
        """Valid tokens and their mask. Negative ids are padding in a non-causal model; so is a loss's ignore index."""
        padding, ignored = None, self.config.cross_entropy_ignore_index
        if not self.config.causal:
            padding = tokens < 0
        elif for_loss and ignored < 0 and tokens.dtype != torch.uint8:
            padding = tokens == ignored
        return check_tokens(tokens, mask, self.config.num_tokens, padding)

    def outputs(self) -> Outputs:
        """Hidden states, logits and losses that respect a subclass's `forward` and any hook on the model."""
        return outputs_of(self)

    def edit(self) -> str | None:
        """How this model's logits may differ from those of the PaLM that we ship, or None."""
        return edits.model_edit(self, int8=True)

    graphed_loss = graphed_loss  # the loss for your own training loop, replayed as a CUDA graph

    # Sampling

    generate = generate
    stream = stream

    def new_cache(self, batch: int, capacity: int) -> KVCache:
        """An empty cache for `capacity` tokens a row, to pass to the model with each further piece of a text."""
        device = device_of(self)
        shape = (len(self.layers), 2, batch, capacity, self.config.kv_width)
        store = torch.zeros(shape, dtype=fast.dtype_of(self, device), device=device)
        return KVCache(store, torch.zeros(batch, dtype=torch.int64, device=device))

    def next_logits(self, tokens: Tensor, mask: Tensor | None, cache: KVCache | None, **lora: Any) -> Tensor:
        """The logits (B, V) that follow each row's last real token."""
        outputs = self.outputs()
        states = outputs.states(tokens, mask, cache=cache, **lora)
        last = states[:, -1:] if mask is None else reorder(states, mask.cumsum(dim=1).argmax(dim=1, keepdim=True))
        return outputs.logits(last)[:, 0]

    def decode_weights(self) -> Weights:
        return weights_of(self)

    # LoRA. A scope is a named set of adapters. A call picks one scope or none, so all of them share the base weights.

    def adapters(self, finetune_scope: str | None = None, disable_lora: bool = False) -> Sequence[Adapter | None]:
        """What each block is to use."""
        scope = self.default_scope if finetune_scope is None else finetune_scope
        return [None] * len(self.layers) if scope is None or disable_lora else self._scope(scope)

    def add_finetune_params(self, scope: str, lora_r: int | None = None) -> None:
        """Add a scope. Until it is trained it changes nothing."""
        if not isinstance(scope, str) or not scope or "." in scope or hasattr(self.finetune_modules, scope):
            raise ValueError(f"{scope!r} cannot name a new LoRA scope: it is no text, is empty, has a dot or is taken")
        rank = self.config.lora_r if lora_r is None else lora_r
        self.finetune_modules[scope] = new_adapters(self.config, self.layers, rank)

    def remove_finetune_params(self, scope: str) -> nn.Module:
        adapters = self._scope(scope)
        del self.finetune_modules[scope]
        if self.default_scope == scope:
            self.default_scope = None
        return adapters

    def merge_finetune_params(self, scope: str) -> None:
        """Add a scope's changes to the base weights, and remove it."""
        merge_adapters(self._scope(scope), self.layers)
        self.remove_finetune_params(scope)

    def finetune_parameters(self, scope: str = "default") -> list[nn.Parameter]:
        return list(self._scope(scope).parameters())

    def palm_parameters(self) -> list[nn.Parameter]:
        """The base weights: all but the scopes'."""
        return [weight for name, weight in self.named_parameters() if not name.startswith("finetune_modules.")]

    def scope_ranks(self) -> dict[str, int]:
        return {scope: adapters[0].q.A.shape[1] for scope, adapters in self.finetune_modules.items()}

    def _scope(self, scope: str) -> Any:
        if scope not in self.finetune_modules:
            raise ValueError(f"no LoRA scope {scope!r}; this model has {list(self.finetune_modules) or 'none'}")
        return self.finetune_modules[scope]

    # Settings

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
        options = building.with_tuples(cls.config_class, settings)
        ranks, default_scope = options.pop("finetune_scopes"), options.pop("default_scope")
        palm = cls(**options)
        for scope, rank in ranks.items():
            palm.add_finetune_params(scope, rank)
        palm.default_scope = default_scope
        palm.adapters()  # raises if that scope is not there
        return palm

    def settings(self) -> dict[str, Any]:
        """The attention back end is one machine's choice, and is not saved. Nor is an ablation that is not in use."""
        config = self.config.arguments()
        for name in ABLATIONS:
            if config[name] == getattr(PaLMConfig, name) == getattr(self.config_class, name):
                del config[name]
        config |= self._own_arguments | {"attn_backend": "auto"}
        return config | {"finetune_scopes": self.scope_ranks(), "default_scope": self.default_scope}

    def architecture(self) -> str | None:
        """The user's class that this model was built from, as MODULE:CLASS; or else that of a block put into it."""
        kinds = map(own_class, (self, *self.layers))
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

    def _block_class(self) -> Any:
        kind = self.block_class
        if self.config.parallel_block or not (isinstance(kind, type) and issubclass(kind, ParallelBlock)):
            return kind
        if kind is not ParallelBlock:
            raise ValueError(f"parallel_block=False does not suit {kind.__name__}; derive that from SerialBlock")
        return SerialBlock

    @property
    def _no_split_modules(self) -> tuple[str, ...]:
        """What Accelerate keeps on one device, and wraps for FSDP."""
        return tuple({type(block).__name__: None for block in self.layers})


source.parts()  # notes the code as it stands, so that a function that is replaced later is found

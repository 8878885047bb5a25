"""The shape and options of a PaLM, and the named presets."""

from dataclasses import dataclass, fields, is_dataclass
from types import NoneType
from typing import Any, get_args

from palm_flash.attention.policy import BACKENDS

FLOAT_MAX = 3e38
MAX_DEPTH = 1024
MAX_SIZE = 2**24  # of the vocabulary and of any width
QK_NORM_EPS = 1e-12
# The options that depart from the paper's model. Each is saved only if it does.
ABLATIONS = (
    *("kv_heads", "parallel_block", "norm", "norm_eps"),
    *("ff_dim", "tie_embeddings", "rotary_base", "rotary_scaling"),
)


def check_range(owner: object, names: str, low: float, below: float = FLOAT_MAX, *, whole: bool = False) -> None:
    """Raise unless each space-separated field of `owner` is in [low, below), or is None where its type allows."""
    for name in names.split():
        value = getattr(owner, name)
        if value is None and (not is_dataclass(owner) or NoneType in get_args(owner.__dataclass_fields__[name].type)):
            continue
        is_number = isinstance(value, int if whole else int | float) and not isinstance(value, bool)
        if not (is_number and low <= value < below):
            bounds = f"at least {low}" + (f" and under {below}" if below < FLOAT_MAX else "")
            raise ValueError(f"{name} must be a {'whole ' * whole}number of {bounds}, not {value!r}")


@dataclass(frozen=True)
class PaLMConfig:
    """The defaults are the paper's PaLM."""

    num_tokens: int
    """Size of the vocabulary."""
    dim: int
    """Width of the residual stream."""
    depth: int
    """Number of blocks."""
    causal: bool = True
    """Each token attends only to itself and to earlier tokens."""
    heads: int = 8
    """Number of query heads."""
    dim_head: int = 64
    """Size of each attention head."""
    ff_mult: int = 4
    """The feed-forward width is ff_mult x dim."""
    attn_dropout: float = 0.0
    """Dropout on the attention weights."""
    ff_dropout: float = 0.0
    """Dropout on the SwiGLU activations."""
    residual_dropout: float = 0.0
    """Dropout on everything that is added to the residual stream: the embeddings and each block's output."""
    qk_rmsnorm: bool = False
    """RMS-normalise queries and keys, with a learned gain."""
    rotary_xpos_scale_base: float | None = None
    """Scale base of xpos, which makes attention decay with distance; 512 is usual. Unset, xpos is off."""
    embed_scale: float = 1.0
    """The input embeddings are multiplied by this factor. The output projection is not."""
    z_loss: float = 0.0
    """Weight of the z-loss, logsumexp(logits) squared, which keeps the logits small. The paper uses 1e-4."""
    lora_r: int = 8
    """Rank of the LoRA adapters that are added to the model later."""
    cross_entropy_ignore_index: int = -100
    """Targets with this token id are left out of the loss."""
    flash_attn: bool = True
    """Use flash attention and the other fused kernels. Turned off, the model runs in plain PyTorch."""
    attn_backend: str = "auto"
    """The attention kernel: auto, sdpa, cudnn, flash, efficient, math, varlen, flash_attn or reference."""
    kv_heads: int = 1
    """Number of key/value heads, which must divide heads. 1 is multi-query attention; heads is multi-head."""
    parallel_block: bool = True
    """Run attention and the feed-forward side by side. Turned off, one follows the other, as in most transformers."""
    norm: str = "layer"
    """The normalization: layer (LayerNorm) or rms (RMSNorm)."""
    norm_eps: float = 1e-5
    """Added to the variance in each norm."""
    ff_dim: int | None = None
    """The feed-forward width. Unset, it is ff_mult x dim."""
    tie_embeddings: bool = True
    """Use the embedding matrix as the output projection. Turned off, the projection has its own matrix."""
    rotary_base: float = 10_000
    """Base of the rotary frequencies; a larger one turns more slowly, which suits longer texts."""
    rotary_scaling: tuple[float, ...] | None = None
    """RoPE scaling for longer texts. One number is the factor of linear scaling. Four are Llama 3's FACTOR LOW HIGH
    LENGTH, such as 32 1 4 8192."""

    def __post_init__(self) -> None:
        check_range(self, "num_tokens dim heads kv_heads dim_head ff_mult ff_dim lora_r", 1, MAX_SIZE + 1, whole=True)
        check_range(self, "depth", 1, MAX_DEPTH + 1, whole=True)
        check_range(self, "attn_dropout ff_dropout residual_dropout", 0, 1)
        check_range(self, "z_loss", 0)
        check_range(self, "embed_scale", 1e-6, 1e12)  # beyond that, the first norm overflows
        check_range(self, "rotary_xpos_scale_base rotary_base", 1)
        check_range(self, "norm_eps", 1e-30, 1)
        check_range(self, "cross_entropy_ignore_index", -(2**63), 2**63, whole=True)
        for name in ("causal", "qk_rmsnorm", "flash_attn", "parallel_block", "tie_embeddings"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if max(self.attn_width, self.ff_width) > MAX_SIZE:
            raise ValueError(f"heads x dim_head and ff_mult x dim must each be at most {MAX_SIZE}")
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads={self.heads}, and {self.kv_heads} does not")
        if self.norm not in ("layer", "rms"):
            raise ValueError(f"norm must be layer or rms, not {self.norm!r}")
        if self.rotary_scaling is not None:
            object.__setattr__(self, "rotary_scaling", _checked_scaling(self.rotary_scaling))
        if self.dim_head % 2:
            raise ValueError(f"dim_head must be even, since rotary embeddings turn pairs; not {self.dim_head}")
        if self.rotary_xpos_scale_base is not None and not self.causal:
            raise ValueError("rotary_xpos_scale_base needs causal=True: xpos would amplify distant later tokens")
        if self.attn_backend not in BACKENDS:
            raise ValueError(f"attn_backend must be one of {', '.join(BACKENDS)}, not {self.attn_backend!r}")
        if not self.flash_attn and self.attn_backend not in ("auto", "reference"):
            raise ValueError(f"attn_backend={self.attn_backend!r} needs flash_attn=True")

    def arguments(self) -> dict[str, Any]:
        """The fields by name, as the model's constructor takes them."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.init}

    @property
    def attn_width(self) -> int:
        return self.heads * self.dim_head

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.dim_head

    @property
    def ff_width(self) -> int:
        return self.ff_dim or self.ff_mult * self.dim

    @property
    def qk_norm_eps(self) -> float:
        """A model whose norms are all RMS norms has one epsilon for all, as Qwen3 does."""
        return self.norm_eps if self.norm == "rms" else QK_NORM_EPS

    @property
    def parts(self) -> tuple[int, ...]:
        """Rows of a block's input projection: queries, keys, values, and the value and gate halves of SwiGLU."""
        return self.attn_width, self.kv_width, self.kv_width, self.ff_width, self.ff_width

    @property
    def matrix_weights(self) -> int:
        """All parameters but the norms' gains."""
        embeddings = self.num_tokens * (1 if self.tie_embeddings else 2)
        return self.dim * (self.depth * (sum(self.parts) + self.attn_width + self.ff_width) + embeddings)

    def flops_per_token(self, length: int) -> int:
        """Of one training step, as appendix B of the paper counts them."""
        only_looked_up = 0 if self.tie_embeddings else self.num_tokens * self.dim
        return 6 * (self.matrix_weights - only_looked_up) + 12 * self.depth * self.attn_width * length


def _checked_scaling(given: Any) -> tuple[float, ...]:
    numbers = tuple(given) if isinstance(given, tuple | list) else (given,)
    are_positive = all(type(number) in (int, float) and 1e-6 <= number < 1e12 for number in numbers)
    if not (are_positive and (len(numbers) == 1 or (len(numbers) == 4 and numbers[1] < numbers[2]))):
        forms = "(factor,) or (factor, low, high, length), all positive and with low under high"
        raise ValueError(f"rotary_scaling must be {forms}; not {given!r}")
    return tuple(map(float, numbers))


PRESETS = {
    "tiny": PaLMConfig(256, dim=64, depth=2, heads=2, dim_head=32),
    "1m": PaLMConfig(256, dim=128, depth=4, heads=4, dim_head=32),
    "30m": PaLMConfig(256, dim=512, depth=8),
    "55m": PaLMConfig(20_000, dim=512, depth=12),
    "1b": PaLMConfig(50_304, dim=2048, depth=16, heads=16, dim_head=128),
    "8b": PaLMConfig(256_000, dim=4096, depth=32, heads=16, dim_head=256),
    "62b": PaLMConfig(256_000, dim=8192, depth=64, heads=32, dim_head=256),
    "540b": PaLMConfig(256_000, dim=18432, depth=118, heads=48, dim_head=256),
}

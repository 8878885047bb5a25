"""The families of `transformers` models that a PaLM can be, as tables that loading and exporting both read.

Cohere's network is PaLM's own. Llama's has serial blocks and RMS norms, and Qwen3's adds a norm on queries and keys.
"""

import warnings
from dataclasses import dataclass
from typing import Any

from palm_flash.layers.config import PaLMConfig

OURS = "palm_flash"  # a key of config.json for what theirs has no place for; `transformers` saves it again


@dataclass(frozen=True)
class Family:
    architecture: str
    options: dict[str, Any]  # those of PaLM that make it this family
    keys: dict[str, str]  # its keys of config.json for our options, beside KEYS
    defaults: dict[str, Any]  # what `transformers` takes for a key that is left out
    gguf: str  # llama.cpp's architecture for it
    least_transformers: str = "4.48"  # earlier ones ignore head_dim


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        options={"parallel_block": False, "norm": "rms", "qk_rmsnorm": False},
        keys={"norm_eps": "rms_norm_eps"},
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False},
        gguf="llama",
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        options={"parallel_block": False, "norm": "rms", "qk_rmsnorm": True},
        keys={"norm_eps": "rms_norm_eps"},
        defaults={"rms_norm_eps": 1e-6, "rope_theta": 10_000, "tie_word_embeddings": False, "head_dim": 128},
        gguf="qwen3",
        least_transformers="4.51",
    ),
    "cohere": Family(
        "CohereForCausalLM",
        options={"parallel_block": True, "norm": "layer"},
        keys={"norm_eps": "layer_norm_eps", "qk_rmsnorm": "use_qk_norm"},
        defaults={
            **{"layer_norm_eps": 1e-5, "rope_theta": 500_000, "tie_word_embeddings": True},
            **{"use_qk_norm": False, "logit_scale": 0.0625},
        },
        gguf="stablelm",
    ),
}
KEYS = {
    "num_tokens": "vocab_size",
    "dim": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "dim_head": "head_dim",
    "ff_dim": "intermediate_size",
    "tie_embeddings": "tie_word_embeddings",
    "rotary_base": "rope_theta",
}
# The keys of each `rope_type`, in the order of our `rotary_scaling`.
SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# Each weight's name in `transformers`, and in GGUF. All but the first three belong to a block.
WEIGHTS = {
    "embedding": ("model.embed_tokens", "token_embd"),
    "last_norm": ("model.norm", "output_norm"),
    "head": ("lm_head", "output"),
    "norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "out": ("self_attn.o_proj", "attn_output"),
    "ff_norm": ("post_attention_layernorm", "ffn_norm"),
    "up": ("mlp.up_proj", "ffn_up"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "down": ("mlp.down_proj", "ffn_down"),
}
# Keys that change the arithmetic, with the only value that we have. `auto_map` names code in the repository.
FIXED: dict[str, Any] = {
    **{"hidden_act": "silu", "partial_rotary_factor": 1, "is_causal": True},
    **dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved", "use_sliding_window"), False),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "quantization_config", "auto_map")),
}
# Keys that leave the logits alone, or that are read one by one.
OTHERS = {
    *("model_type", "architectures", "rope_scaling", "rope_parameters", "layer_types", "attention_dropout", OURS),
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_position_embeddings", "model_max_length", "use_cache"),
    *("dtype", "torch_dtype", "transformers_version", "transformers.js_config", "initializer_range"),
    *("pretraining_tp", "max_window_layers", "is_llama_config"),
}


def family_of(config: PaLMConfig) -> str:
    """The `model_type` that can hold a model of ours."""
    for name, family in FAMILIES.items():
        if all(getattr(config, option) == value for option, value in family.options.items()):
            return name
    raise ValueError(
        f"a model with parallel_block={config.parallel_block} and norm={config.norm!r} cannot be exported: other "
        "libraries have parallel blocks with norm='layer' (Cohere), and serial blocks with norm='rms' (Llama, Qwen3)"
    )


def to_config(config: PaLMConfig) -> dict[str, Any]:
    """The config.json of `transformers` for a model of ours."""
    name, ours = family_of(config), config.arguments() | {"ff_dim": config.ff_width}
    if name == "llama" and config.dim % config.heads:
        raise ValueError(f"heads={config.heads} cannot be exported: in Llama, it must divide dim={config.dim}")
    if name == "cohere" and config.qk_rmsnorm:  # see `portable`. The first half of such a head turns as ours does
        ours |= {"dim_head": 2 * config.dim_head, "rotary_base": config.rotary_base**2}
    theirs: dict[str, Any] = {"architectures": [FAMILIES[name].architecture], "model_type": name, "dtype": "float32"}
    theirs |= {key: ours[option] for option, key in (KEYS | FAMILIES[name].keys).items()}
    theirs |= {"hidden_act": "silu", "attention_bias": False, "rope_theta": float(ours["rotary_base"])}
    if scaling := config.rotary_scaling:
        kind = next(kind for kind, keys in SCALINGS.items() if len(keys) == len(scaling))
        values = [*map(float, scaling[:3]), *map(int, scaling[3:])]
        theirs["rope_scaling"] = {"rope_type": kind, **dict(zip(SCALINGS[kind], values))}
    return theirs | ({"logit_scale": 1 / config.embed_scale} if name == "cohere" else {})


def from_config(given: dict[str, Any]) -> PaLMConfig:
    """The PaLM that a config.json of `transformers` describes, or an error that names the key that we cannot follow."""
    if (family := FAMILIES.get(name := given["model_type"])) is None:
        raise ValueError(f"its model_type is {name!r}, and the ones that palm-flash takes are {', '.join(FAMILIES)}")
    rope = dict(given.get("rope_scaling") or given.get("rope_parameters") or {})
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    for key in {*SCALINGS["llama3"]} & rope.keys():
        if given.get(key) not in (None, rope[key]):  # versions of transformers differ in which of the two counts
            raise ValueError(f"it has {key}={given[key]!r:.40}, and {rope[key]!r:.40} in its rope_scaling; keep one")
    theirs = family.defaults | {key: value for key, value in (given | rope).items() if value is not None}
    if theirs.get("use_sliding_window") is False:
        theirs.pop("sliding_window", None)
    depth, dim, heads = theirs["num_hidden_layers"], theirs["hidden_size"], theirs["num_attention_heads"]
    required = FIXED | {"architectures": [family.architecture], "layer_types": ["full_attention"] * min(depth, 2**12)}
    for key, value in required.items():
        if theirs.get(key, value) != value:
            raise ValueError(f"it has {key}={theirs[key]!r:.80}, and palm-flash supports only {value!r:.40}")
    if kind not in SCALINGS:
        raise ValueError(f"its rope_scaling has rope_type={kind!r}, and palm-flash has only {', '.join(SCALINGS)}")
    keys = KEYS | family.keys
    known = {*FIXED, *OTHERS, *keys.values(), *family.defaults, *SCALINGS[kind]}
    if unknown := [key for key, value in theirs.items() if value and key not in known and not key.startswith("_")]:
        warnings.warn(f"config.json has keys that are no part of {name}, and are ignored: {unknown}", stacklevel=1)

    theirs = {"num_key_value_heads": heads, "head_dim": dim // heads} | theirs
    ours: dict[str, Any] = family.options | {option: theirs[key] for option, key in keys.items()}
    ours["rotary_scaling"] = tuple(theirs[key] for key in SCALINGS[kind]) or None
    if ours["ff_dim"] % dim == 0:
        ours |= {"ff_mult": ours["ff_dim"] // dim, "ff_dim": None}
    if name == "cohere":
        ours["embed_scale"] = 1 / theirs["logit_scale"]
        if ours["qk_rmsnorm"]:
            ours |= {"dim_head": ours["dim_head"] // 2, "rotary_base": ours["rotary_base"] ** 0.5}
    return PaLMConfig(**ours, attn_dropout=theirs.get("attention_dropout", 0.0))


def weight_key(part: str, block: int | None = None) -> str:
    """Its key in a state dict of `transformers`."""
    return f"{WEIGHTS[part][0]}.weight" if block is None else f"model.layers.{block}.{WEIGHTS[part][0]}.weight"

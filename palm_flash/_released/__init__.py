"""The import paths of earlier releases, which keep working. Nothing in the package uses them."""

import importlib
import sys
from contextlib import suppress
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# A module that is gone -> the modules that now hold its names. A package comes before its modules.
MODULES = {
    "cli.use": "cli.generate cli.evaluate cli.doctor cli.model_flags",
    **{f"data.{name}": f"data.corpus.{name}" for name in ("documents", "enwik8", "sources")},
    "fast.decoding": "fast.decode.serve",
    "generation.graph": "_released.graph fast.decode.decoder fast.decode.serve",
    "generation.mixin": "runtime.modules",
    "kernels": "fast.kernels",
    **{f"kernels.{name}": f"fast.kernels.{name}" for name in ("norm", "rotary")},
    **{f"kernels.{name}": f"fast.decode.kernels.{name}" for name in ("decode", "gemv", "sample")},
    **{f"kernels.{name}": f"fast.train.kernels.{name}" for name in ("fp8", "softmax", "swiglu")},
    "layers.fp8": "fast.train.fp8",
    "layers.fused": "_released.fused fast.train.block fast.chooser",
    "layers.inputs": "runtime.inputs",
    "layers.matvec": "fast.decode.cpu",
    "layers.quantized": "runtime.quantized",
    "layers.scopes": "layers.lora",
    "tasks.rlhf": "tasks.rl.trainer",
    "tasks.examples": "data.examples data.order tasks.shared.batches",
    "tasks.recipes": "tasks.pretrain.recipes",
    "tasks.windows": "tasks.pretrain.batches",
    **{f"tasks.{name}": f"tasks.rl.{name}" for name in ("grpo", "ppo", "rollout", "scoring")},
    **{f"tasks.{name}": f"tasks.shared.{name}" for name in ("accuracy", "loading", "policy")},
    "tasks.supervised": "tasks.shared.supervised",
    "tasks.tuning": "tasks.shared.tuning tasks.shared.dataset",
    "training.context": "distributed.context_parallel",
    "training.draws": "distributed.deferred_init",
    "training.monitor": "runs.monitor",
    "training.run_folder": "runs.folder",
    "training.shards": "distributed.shards",
    "training.world": "distributed.world",
}
# A name that has left its module or class, or changed -> what it is now.
NAMES = {
    "attention.policy:obstacle": "attention.policy:unsupported",
    "checkpoint.export:to_cohere": "checkpoint.export:to_transformers",
    "fast.kernels:obstacle": "fast.kernels:unavailable",
    "generation.mixin:Generating": "palm:PaLM",
    "layers.cache:KVCache.behind": "layers.cache:KVCache.with_history",
    "layers.loss:softmax_rows": "fast.train.loss:softmax_rows",
    "layers.loss:summed_cross_entropy": "fast.train.loss:summed_cross_entropy",
    "layers.loss:token_logprobs": "fast.train.loss:token_logprobs",
    "layers.norm:compute_dtype": "runtime.dtypes:compute_dtype",
    "layers.scopes:Scoped": "palm:PaLM",
    "tasks.ppo:PPO.critique": "tasks.rl.ppo:PPO.predict_values",
    "tasks.rollout:Rollouts.critique": "tasks.rl.rollout:Rollouts.predict_values",
    "tasks.windows:Windows": "tasks.pretrain.batches:SequenceSampler",
    "training.context:Context": "distributed.context_parallel:ContextParallel",
    "training.draws:Draws": "distributed.deferred_init:DeferredInit",
    "training.parallel:Alone": "training.parallel:SingleProcess",
    "training.step:Stepper.uncompiled": "training.step:nullcontext",  # outside an update, nothing is compiled now
}


def _stand_in(old: str, homes: list[str]) -> ModuleType:
    """A module that imports `homes` only when it is asked for a name, since the kernels need Triton."""

    def find(name: str) -> Any:
        if name == "__all__":
            return [each for home in homes for each in dir(importlib.import_module(home)) if not each.startswith("_")]
        for home in () if name.startswith("__") else homes:  # tools ask every module for names such as __file__
            with suppress(ImportError, AttributeError):
                return getattr(importlib.import_module(home), name)
        raise AttributeError(f"module {old!r} has no attribute {name!r}; its names are now in {', '.join(homes)}")

    module = ModuleType(old)
    vars(module)["__getattr__"] = find
    return module


def install() -> None:
    """Put each old module in `sys.modules`, where `import` looks first, and each old name in its old place."""
    for place, places in MODULES.items():
        old, homes = f"palm_flash.{place}", [f"palm_flash.{home}" for home in places.split()]
        is_loaded = len(homes) == 1 and homes[0] in sys.modules and not hasattr(sys.modules[homes[0]], "__path__")
        sys.modules[old] = sys.modules[homes[0]] if is_loaded else _stand_in(old, homes)
        package, _, name = old.rpartition(".")
        setattr(importlib.import_module(package), name, sys.modules[old])
    for old, new in NAMES.items():
        module, _, path = old.partition(":")
        owner, _, name = path.rpartition(".")
        setattr(resolve_name(f"palm_flash.{module}:{owner}"), name, resolve_name(f"palm_flash.{new}"))

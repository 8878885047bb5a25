"""Compile every Triton kernel for GPUs that this machine need not have, with the Triton that is installed.

python benchmarks/compile_kernels.py [--sm 80 90] [--quick]

The fast paths run on tensors that hold no data, and each launch stops after compiling, so the kernels get their real
arguments. It fails if a kernel does not compile, needs more shared memory than the GPU has, or is never launched.
"""

import argparse
import importlib
import json
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from harness import SHAPES
from packaging.version import Version
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from palm_flash import PaLM
from palm_flash.fast import edits, kernels
from palm_flash.fast.decode import decoder
from palm_flash.fast.decode.own_decoder import StaticCache
from palm_flash.fast.train import block, loss, orthogonal
from palm_flash.fast.train.update import StepOptions
from palm_flash.layers.config import PRESETS, PaLMConfig
from palm_flash.layers.rotary import rotary_table
from palm_flash.runtime.memory import CHUNK_LOGITS
from palm_flash.runtime.quantized import Int8Linear
from palm_flash.training.muon import COEFFICIENTS
from palm_flash.training.optimizer import BETAS, EPS

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may ask for
DROPOUT = {"ff_dropout": 0.1, "residual_dropout": 0.1}
MODELS = {  # a shape, its dtype, and the batch sizes and cache lengths of its decoding
    "30m": (PRESETS["30m"], torch.bfloat16, [(1, 256), (1, 2048), (64, 2048)]),
    "1b": (replace(PRESETS["1b"], qk_rmsnorm=True, **DROPOUT), torch.bfloat16, [(1, 4096), (16, 4096)]),
    "8b": (PRESETS["8b"], torch.float16, [(1, 256), (16, 4096)]),
    "1m": (PRESETS["1m"], torch.float32, [(1, 256), (2, 512)]),
    "8b in fp32": (PRESETS["8b"], torch.float32, [(2, 512)]),
    "smollm2": (SHAPES["smollm2"], torch.bfloat16, [(1, 1024), (64, 1024)]),
    "llama-1b": (SHAPES["llama-1b"], torch.bfloat16, [(1, 1024), (64, 1024)]),
    "30m, grouped": (replace(PRESETS["30m"], kv_heads=2, qk_rmsnorm=True), torch.bfloat16, [(1, 1024), (4, 256)]),
}


def train(config: PaLMConfig, dtype: torch.dtype, sm: int) -> None:
    from palm_flash.fast.train.kernels import divergence, elementwise, fp8, swiglu

    palm = PaLM.from_config(replace(config, depth=1))
    x = torch.empty(2, 512, config.dim, dtype=dtype, requires_grad=True)
    targets = torch.empty(2, 512, dtype=torch.int64)
    if block.covers(config, dtype):
        rotary = rotary_table(config, torch.arange(512), 512, dtype)
        attention = lambda q, k, v: q + (k + v).repeat(1, config.heads // config.kv_heads, 1, 1)  # noqa: E731
        for graphed in (False, True):
            step = StepOptions(is_graphed=graphed)
            x = block.norm(palm.norm, block.block(palm.layers[0], x, rotary, attention, step=step))
        orthogonal.orthogonalize(torch.empty(2, config.ff_width, config.dim, dtype=torch.bfloat16), COEFFICIENTS)
        orthogonal.orthogonalize(torch.empty(2, 128, config.dim, dtype=torch.bfloat16), COEFFICIENTS)
    weight, number = torch.empty(config.dim**2), torch.empty(())
    for gradient, cast in (weight, None), (weight.to(dtype),) * 2:
        elementwise.adamw_update(weight, gradient, weight, weight, *[number] * 4, cast, betas=BETAS, eps=EPS)
        elementwise.advance_momentum(gradient, weight, gradient, number, number)
        elementwise.apply_update(weight, gradient, number, number, cast)
    head = palm.head_weight().to(dtype)
    (loss.summed_cross_entropy(x, head, targets) + loss.token_logprobs(x, head, targets)[0].sum()).backward()
    divergence.kl_divergence(*[torch.empty(8, config.num_tokens, dtype=dtype)] * 2, 1.0)
    if block.covers(config, dtype) and sm >= 89:
        proj, attended = (torch.empty(1024, width, dtype=dtype) for width in (sum(config.parts), config.attn_width))
        rest = config.ff_width, 0.0, rotary, torch.empty(())
        hidden = swiglu.swiglu(proj, attended, *rest)
        fp8.quantize(hidden, torch.float8_e4m3fn)
        fp8.quantize(head.float(), torch.float8_e4m3fn)
        fp8.quantize(swiglu.swiglu_backward(hidden, proj, *rest)[0], torch.float8_e5m2)


def decode(config: PaLMConfig, dtype: torch.dtype, batch: int, capacity: int) -> None:
    from palm_flash.fast.decode.kernels import attend
    from palm_flash.fast.kernels import int8

    palm = PaLM.from_config(replace(config, depth=2)).to(dtype).requires_grad_(False)
    for name in edits.projection_names(palm.layers[1]):
        setattr(palm.layers[1], name, Int8Linear.from_weight(getattr(palm.layers[1], name).weight))
    int8.dequantized(palm.layers[1].proj_in.weight, palm.layers[1].proj_in.scale, dtype)
    buffers = decoder.Decoder(palm.config, batch, capacity, palm.head_weight())
    buffers.step(decoder.weights_of(palm))

    buffers.draw(*(buffers.tokens.new_empty(rows, 1) for rows in (config.num_tokens, batch)))  # an edited model's step
    q, k = (buffers.x.new_empty(batch, heads, 1, config.dim_head) for heads in (config.heads, config.kv_heads))
    with patch.object(attend, "append_and_attend", attend.append_and_attend._init_fn):  # or its fake form would run
        for window in (None, 256):
            StaticCache(buffers.store, buffers.lengths).with_history(None, 0)(q, k, k, window=window)


def cases(sm: int, quick: bool) -> Iterator[tuple[str, Callable[[], None]]]:
    from palm_flash.fast.kernels.probe import probe

    yield "probe", partial(probe, torch.device("cuda"))
    for name, (config, dtype, shapes) in MODELS.items():
        yield f"{name}, training", partial(train, config, dtype, sm)
        for batch, capacity in shapes[1:] if quick else shapes:
            yield f"{name}, decoding {batch} x {capacity}", partial(decode, config, dtype, batch, capacity)
        if quick:
            return


class EmptyGpu(TorchFunctionMode):
    """Tensors are made on the meta device, and say that they are on a GPU."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        return function(*map(self.real, args), **{name: self.real(value) for name, value in (kwargs or {}).items()})

    @staticmethod
    def real(value: Any) -> Any:
        return torch.device("meta") if isinstance(value, torch.device) else value


@contextmanager
def pretend_gpu(sm: int, launch: Callable) -> Iterator[None]:
    target = GPUTarget("cuda", sm, 32)
    stand_in = {"get_current_device": lambda: sm, "get_current_stream": bool, "get_current_target": lambda: target}
    driver.set_active(SimpleNamespace(**stand_in))
    for module in kernel_modules():  # what a launcher remembers of the last GPU
        for value in vars(module).values():
            getattr(value, "cache_clear", bool)()
    with (
        patch.object(JITFunction, "run", launch),
        patch("torch.cuda.get_device_capability", lambda device=None: divmod(sm, 10)),
        patch("torch.autocast", lambda *args, **options: nullcontext()),
        patch.object(kernels, "usable", lambda x: True),
        patch.object(kernels, "has_tma", lambda x: "gated." not in unused_on(sm)),
        patch.dict(CHUNK_LOGITS, meta=CHUNK_LOGITS["cuda"]),  # a backward pass sees the tensors' true device
        patch.object(kernels, "has_wide_products", lambda device, dtype: False),
        torch.device("meta"),
        EmptyGpu(),
    ):
        yield


def unused_on(sm: int) -> tuple[str, ...]:
    """The files whose kernels the chooser leaves out. Tensor descriptors came with PyTorch 2.9's Triton, 3.5."""
    has_tma = sm == 90 and Version(triton.__version__).release >= (3, 5)
    return ("fp8.",) * (sm < 89) + ("gated.",) * (not has_tma)


def kernel_modules() -> list[Any]:
    packages = [importlib.import_module(f"palm_flash.fast.{name}kernels") for name in ("", "train.", "decode.")]
    return [
        importlib.import_module(f"{p.__name__}.{m.name}") for p in packages for m in pkgutil.iter_modules(p.__path__)
    ]


def name_of(kernel: JITFunction) -> str:
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


def compile_for(sm: int, quick: bool) -> dict[str, Any]:
    compile_or_run, launched, compiled, faults = JITFunction.run, set(), set(), {}

    def launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        launched.add(name_of(kernel))
        try:
            binary = compile_or_run(kernel, *args, grid=grid, warmup=True, **options)
        except Exception as error:
            causes = [str(cause).strip() for cause in (error, error.__cause__) if cause]
            faults.setdefault(name_of(kernel), f"{case}: " + "\n".join(causes))
            return
        compiled.add(binary.hash)
        if binary.metadata.shared > SHARED_KIB[sm] * 1024:
            faults.setdefault(name_of(kernel), f"{case}: needs {binary.metadata.shared // 1024} KiB of shared memory")

    with pretend_gpu(sm, launch):
        for case, run in cases(sm, quick):  # noqa: B007
            run()
    every = {value for module in kernel_modules() for value in vars(module).values() if isinstance(value, JITFunction)}
    for kernel in every:
        is_helper = any(f"{kernel.fn.__name__}(" in other.src.partition("(")[2] for other in every)
        if not is_helper and name_of(kernel) not in launched and not name_of(kernel).startswith(unused_on(sm)):
            faults[name_of(kernel)] = "no case launches it"
    for name, fault in faults.items():
        print(f"sm{sm} {name}, at {fault}\n", file=sys.stderr)
    counts = {"kernels": len(launched), "variants": len(compiled)}
    return {"triton": triton.__version__, "sm": sm, **counts, "failed": sorted(faults)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sm", type=int, nargs="+", default=[80, 90], choices=SHARED_KIB, help="compute capabilities")
    parser.add_argument("--quick", action="store_true", help="one model shape")
    args, failed = parser.parse_args(), False
    for sm in args.sm:
        result = compile_for(sm, args.quick)
        failed |= bool(result["failed"])
        print(json.dumps(result), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()

"""New tokens a second on a CPU, beside eager `transformers` on an export of the same weights.

    python benchmarks/cpu_generation.py [--threads 2] [--rounds 7]

The model is fp32, of width 256 and depth 4, with 4 heads and bytes as tokens. A call samples from 128 tokens to 512, at
batch 1. The contenders take turns in one process, so a change in the machine's load meets them all.
"""

import argparse
import json
import platform
import re
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from palm_flash import PaLM
from palm_flash.checkpoint.export import export
from palm_flash.fast.decode import cpu as matvec

PROMPT, NEW = 128, 384


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


def processor() -> str:
    text = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return next(iter(re.findall(r"model name\s*: (.*)", text)), platform.processor())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    palm, prompt = PaLM(num_tokens=256, dim=256, depth=4, heads=4).eval(), torch.randint(256, (1, PROMPT))
    with tempfile.TemporaryDirectory() as folder:
        export(palm.saved(), folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def ours(count: int) -> torch.Tensor:
        return palm.generate(prompt=prompt, max_new_tokens=count)

    def theirs(count: int) -> torch.Tensor:
        options = {"attention_mask": torch.ones_like(prompt), "do_sample": True, "top_k": 0}
        return model.generate(prompt, max_new_tokens=count, **options)[:, PROMPT:]

    def other_product(count: int) -> torch.Tensor:
        with mock.patch.object(matvec, "choose", lambda *_: torch.nn.functional.linear if batched else matvec.product):
            return ours(count)

    ours(2)
    batched = list(matvec._batch_is_faster.values())[-1:] == [True]
    contenders = {"ours": ours, "transformers": theirs, "ours, with the product that was not chosen": other_product}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    calls = {}
    for name, generate in contenders.items():
        generate(8)
        with Operators() as short:
            generate(8)
        with Operators() as long:
            generate(16)
        calls[name] = (long.count - short.count) / 8
    for _ in range(args.rounds):
        for name, generate in contenders.items():
            start = time.perf_counter()
            assert generate(NEW).shape == (1, NEW)
            speeds[name].append(NEW / (time.perf_counter() - start))

    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    print(json.dumps({"processor": processor(), "threads": args.threads, "batched_product": batched, **versions}))
    for name, rounds in speeds.items():
        ratio = statistics.median(own / other for own, other in zip(rounds, speeds["transformers"]))
        figures = {
            "tokens_per_second": round(statistics.median(rounds)),
            "range": [round(min(rounds)), round(max(rounds))],
        }
        print(json.dumps({"name": name, **figures, "ratio": round(ratio, 2), "operators_per_token": calls[name]}))


if __name__ == "__main__":
    main()

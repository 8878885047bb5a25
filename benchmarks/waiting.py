"""Wall-clock seconds of whole commands, each in a new process: with empty caches, and again with what that left.

    python benchmarks/waiting.py --corpus enwik8-head.gz --pairs helpful-base.jsonl.gz --reviews train.jsonl.bz2

    start      imports PyTorch and starts the GPU, which every command has to do
    pretrain   train.py --steps 500 on the corpus
    sft        on the pairs of hh-rlhf, from a 30m model
    reward     two epochs on the film reviews, from a books model of depth 12 with a BPE of 16,384 tokens

The starting models have random weights. Each result is a JSON line. What a command prints goes to standard error,
after the second at which it was printed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from palm_flash import PaLM
from palm_flash.data.chat import LAYOUT
from palm_flash.data.tokenizer import load_tokenizer
from palm_flash.tasks.pretrain.recipes import recipe

TRAIN = Path(__file__).parent.parent / "train.py"
INPUTS = {"start": None, "pretrain": "corpus", "sft": "pairs", "reward": "reviews"}
CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "PALM_FLASH_CACHE")
START = "import torch; torch.zeros(1, device='cuda' if torch.cuda.is_available() else 'cpu')"
FIGURES = ("steps", "setup_seconds", "train_seconds", "tokens_per_second")


def random_model(folder: Path, preset: str, tokenizer: str | Path, tiny: bool, **changes: int) -> Path:
    config, loaded = recipe("tiny" if tiny else preset), load_tokenizer(tokenizer)
    palm = PaLM.from_config(replace(config.model, num_tokens=-(-loaded.vocab_size // 128) * 128, **changes))
    palm.tokenizer = loaded
    palm.metadata = {"chat": LAYOUT, "trained_length": config.seq_len, "end_token_trained": True}
    palm.save_pretrained(folder / "model")
    return folder / "model"


def prepare(name: str, data: str, folder: Path, tiny: bool) -> list[str | Path]:
    """Make what the command starts from, and return its arguments to Python."""
    if name == "start":
        return ["-c", START]
    if name == "pretrain":
        return [TRAIN, "--data", data, *("--preset tiny --steps 2" if tiny else "--steps 500").split()]
    if name == "sft":
        model, flags = random_model(folder, "30m", "bytes", tiny), "--steps 2" * tiny
    else:
        bpe = ["-m", "palm_flash", "tokenizer", "--data", data, "--vocab-size", "512" if tiny else "16384"]
        subprocess.run([sys.executable, *bpe, "--out", folder / "bpe"], check=True, stdout=sys.stderr)
        model = random_model(folder, "books", folder / "bpe", tiny, depth=1 if tiny else 12)
        flags = "--epochs 2 --lr 1e-4 --valid-share 0.04"
    return ["-m", "palm_flash", name, "--model", model, "--data", data, *flags.split()]


def measure(arguments: list[str | Path], folder: Path, run: str) -> dict[str, object]:
    command, start = [sys.executable, *arguments, "--out", folder / run], time.perf_counter()
    caches = {name: str(folder / name) for name in CACHES}
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=os.environ | caches, encoding="utf-8", errors="replace", **pipe) as process:
        for line in process.stdout:
            print(f"{time.perf_counter() - start:6.1f}  {line.rstrip():.120}", file=sys.stderr, flush=True)
    seconds, path = time.perf_counter() - start, folder / run / "summary.json"
    if process.returncode:
        return {"error": f"exit status {process.returncode}"}
    summary = json.loads(path.read_text()) if path.exists() else {}
    return {"seconds": round(seconds, 1)} | {name: round(summary[name], 1) for name in FIGURES if name in summary}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in filter(None, INPUTS.values()):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--only", nargs="+", default=list(INPUTS), choices=list(INPUTS))
    parser.add_argument("--tiny", action="store_true", help="tiny models and few steps, to try this script on a CPU")
    args = parser.parse_args()
    files = {name: INPUTS[name] and getattr(args, INPUTS[name]) for name in args.only}
    for name, file in files.items():
        if INPUTS[name] and not file:
            parser.error(f"{name} needs --{INPUTS[name]}; give it, or choose the commands with --only")
    for name, file in files.items():
        with tempfile.TemporaryDirectory() as folder:
            arguments = prepare(name, file, Path(folder), args.tiny)
            for run in ("empty", "warm")[name == "start" :]:
                print(json.dumps({"command": name, "caches": run} | measure(arguments, Path(folder), run)), flush=True)


if __name__ == "__main__":
    main()

"""Bits per byte for the seconds spent, from `train.py` itself, and the wait for its first step with nothing compiled.

python benchmarks/quality.py CORPUS [--only default sprint minute]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = Path(__file__).parent.parent / "train.py"
RUNS = {"default": "--seconds 60", "sprint": "--preset sprint", "minute": "--preset minute"}


def measure(corpus: str, flags: str) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder:
        cold = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, TRAIN, "--data", corpus, *flags.split(), "--out", f"{folder}/run"]
        metrics, start = Path(folder, "run/metrics.jsonl"), time.perf_counter()
        with subprocess.Popen(command, env=os.environ | cold, stdout=subprocess.PIPE) as process:
            while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            first_step = time.perf_counter() - start
            printed = process.communicate()[0]
        if process.returncode:
            sys.exit(f"train.py {flags} failed")
        return {"flags": flags, "seconds_to_first_step": first_step} | json.loads(printed) | {"out": None}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--only", nargs="+", default=list(RUNS), choices=list(RUNS))
    args = parser.parse_args()
    for name in args.only:
        print(json.dumps(measure(args.corpus, RUNS[name])), flush=True)

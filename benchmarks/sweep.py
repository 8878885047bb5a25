"""Short sweeps around what `--preset dN` derives: each learning rate and the batch size, scaled one at a time.

    python benchmarks/sweep.py --depths 2 4 6 --data novels.txt.bz2 --tokenizer DIR --tokens 1e7

Other flags go to `pretrain`. Each run prints a JSON line with its validation bits per byte.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from palm_flash.cli.pretrain import pretrain_config
from palm_flash.tasks.pretrain import pretrain

SETTINGS = ["muon_lr", "lr", "batch_size"]
QUIET = ["--out", "None", "--sample-tokens", "0", "--eval-every", "1000000000"]


def sweep(depth: int, flags: list[str], settings: list[str], factors: list[float]) -> Iterator[dict[str, Any]]:
    derived = pretrain_config(["--preset", f"d{depth}", *QUIET, *flags])
    values = {name: getattr(derived.train, name) for name in SETTINGS}
    changes = [{name: type(values[name])(values[name] * factor)} for name in settings for factor in factors]
    for change in [{}, *changes]:
        summary = pretrain(replace(derived, train=replace(derived.train, **change)))
        yield {"depth": depth, **values, **change, "derived": not change, "valid_bpb": summary["valid_bpb"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--depths", type=int, nargs="+", required=True)
    parser.add_argument("--settings", nargs="+", default=SETTINGS, choices=SETTINGS)
    parser.add_argument("--factors", type=float, nargs="+", default=[0.5, 2])
    args, flags = parser.parse_known_args()
    for depth in args.depths:
        for line in sweep(depth, flags, args.settings, args.factors):
            print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

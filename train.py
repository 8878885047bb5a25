"""Pretrain PaLM.

    python train.py                      a first run that needs no network: minutes on a CPU or a GPU
    python train.py --data enwik8        downloads enwik8 into data/
    python train.py --preset enwik8      a larger model that trains for eight minutes on a GPU
    python train.py --data book.txt --seconds 60
    python train.py --data 'shards/*.parquet' --tokenizer openai-community/gpt2     see docs/data.md
    torchrun --nproc-per-node 8 train.py --parallel fsdp     several GPUs: see docs/speed.md
    python train.py --help               every setting

What happens, in the order to read it:

    palm_flash/tasks/pretrain/recipes.py   the model and the settings that each --preset stands for
    palm_flash/data/corpus/                files to tokens, and the three splits
    palm_flash/tasks/pretrain/task.py      windows of the corpus, the loss, and bits per byte
    palm_flash/training/loop.py            the loop: steps, evaluation, checkpoints
    palm_flash/training/step.py            one update, which on a GPU is one CUDA graph
"""

import sys

from palm_flash.cli.flags import plain_errors
from palm_flash.cli.pretrain import pretrain_config, print_summary
from palm_flash.tasks.pretrain import pretrain

if __name__ == "__main__":
    with plain_errors():
        config = pretrain_config(sys.argv[1:])  # the recipe that suits this device, with the flags on top
        summary = pretrain(config)
        print_summary(summary)

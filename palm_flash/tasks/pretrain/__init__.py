"""Pretraining: `task` is the run, `start` loads what it needs, `recipes` are its presets, `batches` cuts the corpus."""

from palm_flash.tasks.pretrain.config import PretrainConfig
from palm_flash.tasks.pretrain.task import Pretraining, pretrain, pretraining_loop

__all__ = ["PretrainConfig", "Pretraining", "pretrain", "pretraining_loop"]

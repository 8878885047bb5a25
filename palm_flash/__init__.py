"""PaLM with flash attention, a reward model and RLHF."""

from palm_flash import _released
from palm_flash.attention import attend, ring_attention, shard_positions, shard_sequence
from palm_flash.layers.block import ParallelBlock
from palm_flash.layers.config import PRESETS, PaLMConfig
from palm_flash.layers.serial_block import SerialBlock
from palm_flash.palm import PaLM
from palm_flash.reward import RewardModel
from palm_flash.runtime.modules import LatestValue
from palm_flash.tasks.rl.trainer import RLHFTrainer
from palm_flash.tasks.trainers import DPOTrainer, RewardTrainer, SFTTrainer

__version__ = "0.1.0"
__all__ = [
    "PRESETS",
    "DPOTrainer",
    "LatestValue",
    "PaLM",
    "PaLMConfig",
    "ParallelBlock",
    "RLHFTrainer",
    "RewardModel",
    "RewardTrainer",
    "SFTTrainer",
    "SerialBlock",
    "attend",
    "ring_attention",
    "shard_positions",
    "shard_sequence",
]

_released.install()

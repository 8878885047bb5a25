"""Multi-query and grouped attention behind one entry point.

Shapes, here and everywhere: B batch, T queries, S keys, H heads, K key/value heads, D head size, C model width,
V vocabulary.
"""

from palm_flash.attention.dispatch import attend
from palm_flash.attention.layouts import shard_positions, shard_sequence
from palm_flash.attention.ring import ring_attention

__all__ = ["attend", "ring_attention", "shard_positions", "shard_sequence"]

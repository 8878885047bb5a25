"""Multi-query attention behind one entry point.

Shapes, here and everywhere: B batch, T queries, S keys, H heads, D head size, C model width, V vocabulary.
"""

from palm_flash.attention.dispatch import attend

__all__ = ["attend"]

"""The one training loop, and what it is made of."""

from palm_flash.distributed import shards, world  # noqa: F401  # FORWARD

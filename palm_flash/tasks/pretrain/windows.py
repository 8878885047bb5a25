# FORWARD
from palm_flash.tasks.pretrain.batches import MAX_SHUFFLED, bits_per_byte, to_device  # noqa: F401
from palm_flash.tasks.pretrain.batches import SequenceSampler as Windows  # noqa: F401

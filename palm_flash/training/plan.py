# FORWARD
from palm_flash.training.task import DataSize, weights_device  # noqa: F401

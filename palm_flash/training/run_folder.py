# FORWARD
from palm_flash.runs.folder import RunFolder, read_metrics, stored_progress, trained_length  # noqa: F401
from palm_flash.training.config import began_as  # noqa: F401

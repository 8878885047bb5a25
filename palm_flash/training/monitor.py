# FORWARD
from palm_flash.runs.monitor import Monitor  # noqa: F401

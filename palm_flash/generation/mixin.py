# FORWARD
from palm_flash.runtime.modules import evaluating  # noqa: F401

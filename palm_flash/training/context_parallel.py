# FORWARD
from palm_flash.distributed.context_parallel import ContextParallel  # noqa: F401

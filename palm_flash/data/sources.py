# FORWARD
from palm_flash.data.corpus.sources import builtin_file, plain_file, unpack  # noqa: F401

# FORWARD
from palm_flash.data.corpus.documents import Reading, unescaped  # noqa: F401
from palm_flash.data.terminal import warn  # noqa: F401

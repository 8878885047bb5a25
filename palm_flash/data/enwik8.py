# FORWARD
from palm_flash.data.corpus.enwik8 import fetch, find  # noqa: F401

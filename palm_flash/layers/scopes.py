# FORWARD
# ruff: noqa
import sys

Scoped = sys.modules["palm_flash.palm"].PaLM

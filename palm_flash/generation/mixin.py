# FORWARD
# ruff: noqa
import sys
from palm_flash.runtime.modules import evaluating

Generating = sys.modules["palm_flash.palm"].PaLM

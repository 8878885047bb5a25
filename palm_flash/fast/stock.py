# FORWARD
# ruff: noqa
from palm_flash.fast.edits import *
from palm_flash.fast.edits import forward_edit as wraps_forward
from palm_flash.runtime.modules import GradientMask, has_hooks

# FORWARD
# ruff: noqa
from palm_flash.fast.train.fp8 import *

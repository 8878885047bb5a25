# FORWARD
# ruff: noqa
from palm_flash.runtime.inputs import *

# FORWARD
# ruff: noqa
from palm_flash.fast.decode.decoder import *

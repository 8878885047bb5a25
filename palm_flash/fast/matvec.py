# FORWARD
# ruff: noqa
from palm_flash.fast.decode.cpu import product, suits

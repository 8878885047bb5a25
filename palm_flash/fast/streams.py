# FORWARD
# ruff: noqa
from palm_flash.fast.graphs import Branch

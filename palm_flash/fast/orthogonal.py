# FORWARD
# ruff: noqa
from palm_flash.fast.train.orthogonal import *

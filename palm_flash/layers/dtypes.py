# FORWARD
# ruff: noqa
from palm_flash.runtime.dtypes import *

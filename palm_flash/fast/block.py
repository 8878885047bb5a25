# FORWARD
import importlib
import sys

sys.modules[__name__] = importlib.import_module("palm_flash.fast.train.block")

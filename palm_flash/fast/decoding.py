# FORWARD
import importlib
import sys

sys.modules[__name__] = importlib.import_module("palm_flash.fast.decode.serve")

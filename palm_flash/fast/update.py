# FORWARD
# mypy: allow-untyped-defs
import sys
from contextlib import contextmanager

from palm_flash.fast.train.update import StepOptions


@contextmanager
def updating(compiles, casts, is_graphed=False):
    kind = sys.modules["palm_flash.palm"].PaLM
    before, kind.step_options = kind.step_options, StepOptions(compiles, casts, is_graphed)
    try:
        yield
    finally:
        kind.step_options = before

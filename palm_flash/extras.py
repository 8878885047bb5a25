"""Optional packages, imported when they are first needed."""

import importlib
from types import ModuleType


class MissingExtra(ImportError):
    """An optional package is needed and not installed."""


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say what it is needed for and how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtra(f"{purpose} needs {package} ({error}): pip install {package}") from error

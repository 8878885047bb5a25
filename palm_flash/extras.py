"""Optional packages, imported when they are first needed."""

import importlib
from types import ModuleType

from packaging.specifiers import SpecifierSet

VERSIONS = {"tokenizers": "~=0.21"}  # as in setup.py. Version 1 has another interface, and no trainers


class MissingExtra(ImportError):
    """An optional package is needed and not installed."""


def require(module: str, purpose: str) -> ModuleType:
    """Import `module`, or say what it is needed for and how to install it."""
    package = module.partition(".")[0]
    wanted = VERSIONS.get(package, "")
    try:
        found = importlib.import_module(module)
        if wanted and not SpecifierSet(wanted).contains(found.__version__, prereleases=True):
            raise ImportError(f"version {found.__version__} is installed")
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs {package} ({error}): pip install {package}{wanted}") from error
    return found

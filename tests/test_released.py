"""Every public function, class, method and argument of the first release is still there, under its old name."""

import functools
import importlib
import inspect
import re
from importlib.util import find_spec

from support import ROOT

from palm_flash.tasks.pretrain.recipes import recipe


def lacking(line):
    module, name, arguments = re.fullmatch(r"(.+):(.+)\((.*)\)", line).groups()
    if ".kernels." in module and not find_spec("triton"):
        return None
    try:
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return line
    parameters = inspect.signature(found).parameters if arguments else {}
    return line if set(arguments.split()) - set(parameters) else None


def test_every_released_name_and_argument_is_there():
    assert list(filter(None, map(lacking, (ROOT / "tests/fixtures/interface-v1.txt").read_text().splitlines()))) == []


def test_an_old_path_is_the_same_object_as_the_new_one():
    import palm_flash.tasks.recipes

    import palm_flash
    from palm_flash import kernels

    assert palm_flash.tasks.recipes.recipe is recipe and kernels.usable is palm_flash.fast.kernels.usable
    assert palm_flash.generation.graph.release is palm_flash.fast.decoding.release

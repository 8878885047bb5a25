"""The public names, and every name, argument and flag of earlier releases. Add to the fixtures; never remove."""

import ast
import inspect
import re
from importlib.util import find_spec
from pkgutil import resolve_name

import pytest
from support import ROOT

import palm_flash
from palm_flash.cli import main
from palm_flash.tasks.pretrain.recipes import recipe


def fixture(name):
    return (ROOT / "tests/fixtures" / name).read_text().splitlines()


def lacking(line):
    name, arguments = re.fullmatch(r"(.+)\((.*)\)", line).groups()
    if ".kernels." in name and not find_spec("triton"):
        return None
    try:
        found = resolve_name(name)
    except (ImportError, AttributeError):
        return line
    parameters = inspect.signature(found).parameters if arguments else {}
    return line if set(arguments.split()) - set(parameters) else None


def public_names():
    rows = re.findall(r"^\| `([\w.]+)` \| (.+?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    return {f"{module}:{name}" for module, names in rows for name in re.findall(r"\w+", names)}


@pytest.mark.parametrize("name", ["interface-v1.txt", "interface-v2.txt"])
def test_every_released_name_and_argument_is_there(name):
    assert list(filter(None, map(lacking, fixture(name)))) == []


@pytest.mark.parametrize("line", fixture("flags-v2.txt"), ids=lambda line: line.split()[0])
def test_every_released_flag_is_there(line, capsys):
    command, *flags = line.split()
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags) <= set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))


def test_the_page_of_public_names_has_all_that_is_offered_and_nothing_else():
    public = public_names()
    assert [name for name in public if lacking(f"{name}()")] == []
    assert {name for name in public if name.startswith("palm_flash:")} == {
        f"palm_flash:{n}" for n in palm_flash.__all__
    }
    assert {re.match(r"[\w.]+:\w+", line)[0] for line in fixture("interface-v2.txt")} <= public


def test_the_manual_and_the_examples_import_public_names_alone():
    codes = [path.read_text() for path in (ROOT / "train.py", *ROOT.glob("examples/*.py"))]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        codes += re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    imports = (node for code in codes for node in ast.walk(ast.parse(code)) if isinstance(node, ast.ImportFrom))
    used = {f"{node.module}:{name.name}" for node in imports for name in node.names if "palm_flash" in node.module}
    assert used - public_names() == set()


def test_an_old_path_gives_the_same_object_as_the_new_one():
    import palm_flash.tasks.recipes

    from palm_flash import kernels

    assert palm_flash.tasks.recipes.recipe is recipe and kernels.usable is palm_flash.fast.kernels.usable
    assert palm_flash.generation.graph.release is palm_flash.fast.decoding.release
    exec("from palm_flash.tasks.examples import *", scope := {})
    assert {"Example", "Buckets", "pad"} <= scope.keys()

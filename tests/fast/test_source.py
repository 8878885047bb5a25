"""An edit to the plain model's files is found however rarely it acts, and a comment is no edit."""

import ast
import importlib
import shutil
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, relative_error, small_palm

from palm_flash import PaLM
from palm_flash.fast import source

SIZES = {"num_tokens": 50, "dim": 32, "depth": 2, "heads": 2, "dim_head": 16}


@contextmanager
def edited_package(folder, file, old, new):
    """Import a copy of the package with one change to its text."""
    shutil.copytree(ROOT / "palm_flash", folder / "palm_flash")
    path = folder / "palm_flash" / file
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "palm_flash"}
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module("palm_flash")
    finally:
        sys.path.remove(str(folder))
        for name in [name for name in sys.modules if name.partition(".")[0] == "palm_flash"]:
            del sys.modules[name]
        sys.modules.update(ours)


def test_the_model_is_unedited():
    edits = list(filter(None, map(source.edit, source.PARTS)))
    assert not edits, f"{edits}: your code runs in place of the fast paths, so the tests of those paths will fail too"


@pytest.mark.parametrize(
    ("file", "old", "new", "parts"),
    [
        (
            "layers/block.py",
            "        config = self.config\n",
            '        """Mine."""\n        config = (  # mine\n self.config)\n',
            [],
        ),
        ("layers/block.py", "(3 * weight.shape[1]) ** -0.5", "0.02", []),  # initial weights are no arithmetic
        ("layers/config.py", "QK_NORM_EPS = 1e-12", "QK_NORM_EPS = 2e-12", ["the blocks"]),
        ("layers/block.py", "import rotate\n", "import rotate\nrotate = lambda q, k, table: (q, k)\n", ["the blocks"]),
        ("layers/sequences.py", "arange(self.span,", "arange(1, self.span + 1,", ["the hidden states"]),
        ("palm.py", "ignore_index=-1,", "ignore_index=-1, label_smoothing=1e-9,", ["the loss"]),
        ("generation/sampling.py", "< sampling.top_p)", "<= sampling.top_p)", ["sampling"]),
    ],
)
def test_only_the_part_whose_code_changed_is_edited(tmp_path, file, old, new, parts):
    with edited_package(tmp_path, file, old, new) as package:
        assert [part for part in source.PARTS if package.fast.source.edit(part)] == parts
        assert (package.PaLM(**SIZES).edit() is None) == (parts in ([], ["the loss"], ["sampling"]))


@pytest.mark.filterwarnings("ignore:this model carries")
def test_an_edit_that_acts_only_past_position_256_is_honoured_and_not_exported(tmp_path):
    line = "        if adapter is not None:\n            out ="
    late = "        out = torch.cat((out[:, :256], -out[:, 256:]), dim=1)\n"
    weights, prompt = small_palm().state_dict(), torch.randint(50, (1, 250))
    with edited_package(tmp_path, "layers/block.py", line, late + line) as package:
        palm = package.PaLM(**SIZES)
        palm.load_state_dict(weights)
        for count in (6, 20):  # the cache that served the shorter text does not serve the longer
            new, logprobs = palm.generate(prompt=prompt, max_new_tokens=count, return_logprobs=True)
            full = palm(torch.cat((prompt, new), dim=1))[:, 249:-1].log_softmax(dim=-1)
            assert relative_error(logprobs, full.gather(2, new[..., None])[..., 0]) < 1e-5
        with pytest.raises(ValueError, match=r"the source of the blocks was edited$"):
            package.checkpoint.export.export(palm.saved(), tmp_path / "out")


@pytest.mark.parametrize(
    ("owner", "name", "value"), [(F, "silu", F.gelu), (PaLM.logits, "__code__", (lambda self, hidden: 0).__code__)]
)
def test_a_replacement_is_named_for_as_long_as_it_lasts(owner, name, value):
    palm = small_palm()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        assert palm.edit().endswith(f".{name} was replaced")
    assert palm.edit() is None


def test_a_syntax_tree_reads_the_same_in_every_python():
    assert source.syntax(ast.parse('def f(x: int) -> str:\n    "Doc."\n    return f"a{x:{x}g}"').body) == (
        "[FunctionDef(args=arguments(args=[arg(arg='x')]), body=[Return(value=f[Name(id='x')])], name='f')]"
    )

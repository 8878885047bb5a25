import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from support import small_palm

from palm_flash import PaLM
from palm_flash.checkpoint.atomic import current, replacing
from palm_flash.checkpoint.export import export

ENTRIES = ("model/a", "model/b", "state/a", "summary")
COPY_NUMBERS = itertools.count()


def save(folder, version):
    with replacing(folder) as staging:
        for name in ENTRIES:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(version)


def version_in(folder):
    [version] = {current(folder / top).joinpath(*rest).read_text() for top, *rest in (e.split("/") for e in ENTRIES)}
    return version


def killed_at_each_point(monkeypatch, folder, work):
    """What a kill would leave: a copy of `folder` from just before each call that changes it, and from the end."""
    copies, copying = [], []

    def watched(call):
        def copy_and_call(*args, **options):
            if not copying:
                copying.append(True)
                copies.append(shutil.copytree(folder, Path(f"{folder}-{next(COPY_NUMBERS)}")))
                copying.clear()
            return call(*args, **options)

        return copy_and_call

    with monkeypatch.context() as patch:
        for name in ("unlink", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for name in ("mkdir", "rename", "replace", "rmdir", "write_text"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        work()
    return [*copies, folder]


def test_a_kill_at_any_point_leaves_one_whole_version_and_the_next_save_works(monkeypatch):
    save(folder := Path("run"), "old")
    remains = killed_at_each_point(monkeypatch, folder, lambda: save(folder, "new"))
    versions = [version_in(left) for left in remains]
    assert versions == sorted(versions, reverse=True) and min(map(versions.count, ("old", "new"))) > 5
    for left, version in list(zip(remains, versions))[::3]:  # and so does a second kill, while the first is repaired
        again = killed_at_each_point(monkeypatch, left, lambda: save(left, "newer"))  # noqa: B023
        assert {version_in(twice) for twice in again} == {version, "newer"}
        assert sorted(path.name for path in left.iterdir()) == ["model", "state", "summary"]


def test_a_kill_during_save_pretrained_leaves_one_whole_model(monkeypatch, tokens, subwords):
    old, new = small_palm(), small_palm(depth=1)
    new.tokenizer = subwords
    old.save_pretrained("out")
    depths = set()
    for left in killed_at_each_point(monkeypatch, Path("out"), lambda: new.save_pretrained("out")):
        with monkeypatch.context() as patch:
            patch.chdir(left)
            loaded = PaLM.from_pretrained(".")
        original = old if loaded.tokenizer is None else new
        assert torch.equal(loaded(tokens), original(tokens))
        depths.add(loaded.config.depth)
        old.save_pretrained(left)
    assert depths == {1, 2}


def test_a_write_that_runs_out_of_room_loses_nothing(tokens):
    resource = pytest.importorskip("resource")
    (palm := small_palm()).save_pretrained("model")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        for write in (lambda: small_palm().save_pretrained("model"), lambda: export(palm.saved(), "exported")):
            with pytest.raises(OSError, match=r"\Acould not write model.safetensors.*\Z"):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert torch.equal(PaLM.from_pretrained("model")(tokens), palm(tokens))
    assert sorted(os.listdir("model")) == ["config.json", "model.safetensors"] and not os.listdir("exported")

"""Machines that are not at hand, through what PyTorch would say of them."""

from contextlib import nullcontext

import pytest
import torch
from support import ROOT, relative_error, small_palm

from palm_flash import PRESETS
from palm_flash.cli import main
from palm_flash.fast import edits, kernels
from palm_flash.training import machine, precision

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200 NVL", 835),
        ("Tesla T4", 65),
        ("NVIDIA L4", 121),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_peak_speed_is_right_or_unknown(monkeypatch, name, tflops):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert precision.peak_flops(GPU) == (tflops and tflops * 1e12)


def test_a_mac_takes_its_gpu_except_under_torchrun(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert (precision.pick_device().type, precision.pick_device("cpu")) == ("mps", CPU)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert precision.pick_device() == CPU


def test_an_amd_gpu_is_not_judged_on_nvidias_scale(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Instinct MI250X")
    assert machine.versions(GPU)["device"] == "AMD Instinct MI250X"
    assert "NVIDIA" in kernels.unavailable.__wrapped__(GPU)
    with pytest.raises(ValueError, match="fp8 needs"):
        precision.convert_to_fp8(small_palm(), GPU)


def test_an_unknown_torchao_runs_its_own_fp8_layer_and_says_so(monkeypatch):
    pytest.importorskip("torchao")
    assert f"torchao{precision.TORCHAO}" in (ROOT / "setup.py").read_text()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.18.0")
    precision.convert_to_fp8(known := small_palm(), GPU)
    assert edits.blocks_edit(known) is None

    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.19.0")
    palm, tokens = small_palm(), torch.randint(50, (2, 16))
    expected = palm(tokens)
    with pytest.warns(UserWarning, match=r"torchao 0\.19\.0.*pip install"):
        precision.convert_to_fp8(palm, GPU)
    assert "stands in place of Linear" in edits.blocks_edit(palm)
    with torch.no_grad():
        assert relative_error(palm(tokens), expected) < 1e-6


def test_a_batch_that_cannot_fit_is_refused_with_the_advice():
    machine.check_batch_fits(PRESETS["tiny"], CPU, 64, 1024, "lower --batch-size")
    with pytest.raises(ValueError, match=r"16,000,000 x 1,024 tokens.*lower --batch-size"):
        machine.check_batch_fits(PRESETS["tiny"], CPU, 16_000_000, 1024, "lower --batch-size")


def test_doctor_names_the_path_of_a_saved_model(tmp_path, capsys):
    small_palm(flash_attn=False, dim_head=8).save_pretrained(tmp_path / "plain")
    main(["doctor", "--device", "cpu"])
    assert "decoding  lean CPU step" in capsys.readouterr().out
    main(["doctor", "--device", "cpu", "--model", str(tmp_path / "plain")])
    out = capsys.readouterr().out
    assert out.count("the model's own code (flash_attn=False)") == 3 and "head size 8" in out


def test_a_compiler_without_python_h_means_no_kernels_and_says_why(monkeypatch):
    pytest.importorskip("triton")

    def probe(device):
        raise RuntimeError("main.c:5:10: fatal error: Python.h: No such file or directory")

    monkeypatch.setattr("palm_flash.fast.kernels.probe.probe", probe)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    with pytest.warns(UserWarning, match="runs plain PyTorch") as caught:
        assert "Python.h: No such file" in kernels.unavailable.__wrapped__(GPU)
    assert len(caught) == 1

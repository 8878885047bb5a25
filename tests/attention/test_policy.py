import itertools
import sys
from dataclasses import replace

import pytest
import torch

from palm_flash.attention import attend, dispatch, flash_attn
from palm_flash.attention.policy import Case, choose, unsupported

H100 = Case("2.11.0+cu130", "cuda", (9, 0), torch.bfloat16, 64, cudnn_version=91900)
MI300 = {"rocm": True, "capability": (9, 4), "cudnn_version": 0}
GPUS = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)]


@pytest.mark.parametrize(
    ("changes", "kernel"),
    [
        ({}, "flash"),
        ({"fixed_shapes": True}, "cudnn"),
        ({"fixed_shapes": True, "capability": (10, 0)}, "cudnn"),
        ({"fixed_shapes": True, "capability": (8, 0)}, "flash"),
        ({"fixed_shapes": True, "capability": (12, 0)}, "flash"),
        ({"fixed_shapes": True, "torch_version": "2.6.0"}, "flash"),
        ({"fixed_shapes": True, "head_size": 256}, "flash"),
        ({"fixed_shapes": True, "mask": "folded"}, "flash"),
        ({"fixed_shapes": True, "mask": "keys"}, "varlen"),
        ({"mask": "keys", "large": False}, "efficient"),
        ({"mask": "keys", "dropout": True}, "efficient"),
        ({"mask": "keys", "torch_version": "2.9.1"}, "efficient"),
        ({"mask": "pairs"}, "efficient"),
        ({"dtype": torch.float32}, "efficient"),
        ({"dtype": torch.float64}, "math"),
        ({"head_size": 320}, "efficient"),
        ({"capability": (8, 6)}, "flash"),
        ({"capability": (8, 9), "head_size": 224}, "efficient"),
        ({"capability": (7, 0), "dtype": torch.float16}, "efficient"),
        ({"capability": (7, 5)}, "math"),
        ({"capability": (12, 0), "torch_version": "2.6.0"}, "efficient"),
        ({"torch_version": "2.14.0.dev20260801+cu130"}, "flash"),
        ({"fixed_shapes": True, "dropout": True}, "cudnn"),
        ({"fixed_shapes": True, "dropout": True, "odd_dropout": True}, "flash"),
        ({"fixed_shapes": True, "dropout": True, "cudnn_version": 91300}, "flash"),
        ({"fixed_shapes": True, "odd_length": True}, "cudnn"),
        ({"fixed_shapes": True, "odd_length": True, "cudnn_version": 91501}, "cudnn"),
        ({"fixed_shapes": True, "odd_length": True, "cudnn_version": 91500}, "flash"),
        ({"fixed_shapes": True, "cudnn_version": 91002}, "cudnn"),
        ({"fixed_shapes": True, "cudnn_version": 0}, "flash"),
        ({"flash_built": False}, "efficient"),
        ({"flash_built": False, "mask": "keys"}, "efficient"),
        ({"flash_built": False, "fixed_shapes": True}, "cudnn"),
        ({**MI300, "fixed_shapes": True, "cudnn_version": 91900}, "flash"),
        ({**MI300, "head_size": 256, "torch_version": "2.6.0+rocm6.2"}, "flash"),
        ({**MI300, "capability": (11, 0), "mask": "keys"}, "efficient"),
        ({**MI300, "dtype": torch.float32}, "efficient"),
        ({**MI300, "head_size": 320}, "math"),
        ({"device": "cpu", "flash_built": False}, "flash"),
        ({"device": "cpu", "dtype": torch.float32}, "flash"),
        ({"device": "cpu", "dropout": True}, "math"),
        ({"device": "mps", "dtype": torch.float16}, "math"),
    ],
)
def test_auto_chooses(changes, kernel):
    choice = choose(replace(H100, **changes))
    assert choice.kernels[0] == kernel
    assert choice.reason


def test_auto_lists_only_kernels_that_can_run_and_ends_on_math():
    machines = [("cuda", gpu) for gpu in GPUS] + [("cpu", (0, 0)), ("mps", (0, 0))]
    dtypes, masks = (torch.float32, torch.float16, torch.bfloat16), ("none", "folded", "keys", "pairs")
    for version, machine, *rest in itertools.product(
        ("2.6.0", "2.13.0"), machines, dtypes, (64, 256), masks, (0, 1), (0, 1)
    ):
        case = Case(version, *machine, *rest)
        kernels = choose(case).kernels
        assert kernels[-1] == "math"
        assert not any(unsupported(kernel, case) for kernel in kernels)
        assert case.mask == "none" or "cudnn" not in kernels


@pytest.mark.parametrize(
    ("backend", "changes", "cause"),
    [
        ("auto", {"torch_version": "2.5.1"}, "PyTorch 2.6 or later, not 2.5.1"),
        ("flash", {"dtype": torch.float32}, "fp16 or bf16, not float32"),
        ("flash", {"capability": (7, 5)}, "compute capability 8.0"),
        ("cudnn", {"mask": "keys"}, "mask"),
        ("cudnn", {"dropout": True, "odd_dropout": True}, "multiple of 1/16"),
        ("cudnn", {"odd_length": True, "cudnn_version": 91002}, "before cuDNN 9.15.1"),
        ("cudnn", MI300, "NVIDIA"),
        ("flash", {"flash_built": False}, "built without it"),
        ("flash_attn", {}, "pip install flash-attn"),
        ("fastest", {}, "unknown attention backend 'fastest'"),
    ],
)
def test_a_refusal_names_its_cause(backend, changes, cause):
    with pytest.raises(ValueError, match=cause):
        choose(replace(H100, **changes), backend)


@pytest.mark.parametrize(
    ("length", "dropout", "odd"), [(128, 0.0, (False, False)), (128, 0.1, (True, False)), (100, 0.125, (False, True))]
)
def test_a_call_tells_the_policy_of_its_rate_and_length(monkeypatch, length, dropout, odd):
    cases = []
    monkeypatch.setattr(dispatch, "choose", lambda case, backend: cases.append(case) or choose(case, backend))
    monkeypatch.setattr(dispatch, "plan", dispatch.plan.__wrapped__)
    attend(*torch.randn(3, 1, 1, length, 8), causal=True, dropout=dropout, fixed_shapes=True)
    assert [(case.odd_dropout, case.odd_length) for case in cases] == [odd]


@pytest.mark.parametrize(
    ("hip", "flash_built", "cudnn", "kernel"),
    [
        (None, True, 91900, "cudnn"),
        (None, True, 91002, "flash"),
        (None, False, None, "efficient"),
        ("6.4", True, 3_004_000, "flash"),
    ],
)
def test_the_plan_asks_how_pytorch_was_built(monkeypatch, hip, flash_built, cudnn, kernel):
    monkeypatch.setattr(torch, "__version__", "2.11.0")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: flash_built)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    choice = dispatch.plan.__wrapped__(torch.device("cuda"), torch.bfloat16, 64, fixed_shapes=True, odd_length=True)
    assert choice.kernels[0] == kernel


def test_a_flash_attn_without_the_version_2_kernels_does_not_count(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in ("flash_attn", "flash_attn_2_cuda"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert not flash_attn.installed.__wrapped__()

import gc
import os
from pathlib import Path

import pytest
import torch

from palm_flash.fast import chooser, kernels

gc.set_threshold(100_000)  # the libraries that tests import make millions of objects, and little garbage
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # where Triton is installed, its kernels are then tested on the CPU
if "PYTEST_XDIST_WORKER" in os.environ:  # with more threads than cores, the workers spin waiting for one another
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["PALM_FLASH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def real_data():
    if not (folder := os.environ.get("PALM_FLASH_TEST_DATA")):
        pytest.skip("PALM_FLASH_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def kernel_dtype(device, monkeypatch):
    """Switches the kernels on for `device`. On the CPU they run in Triton's interpreter, which has no bf16."""
    pytest.importorskip("triton", "3.7" if device.type == "cpu" else None)  # older interpreters fail on new NumPy
    monkeypatch.setattr(chooser, "MIN_TOKENS", 1)
    if device.type == "cuda":
        return torch.bfloat16
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off when there is a GPU")
    monkeypatch.setattr(kernels, "usable", lambda x: x.dtype != torch.float64)
    monkeypatch.setattr(kernels, "unavailable", lambda device: None)
    return torch.float16

import shutil
from importlib.util import find_spec

import pytest
import torch

from dusknet.kernels.binary import kernels_of


@pytest.fixture(params=["cpu", "cuda", "turing"])
def binary_path(request):
    """Each set of binary kernels, and where its maps lie."""
    if request.param == "cpu":
        return kernels_of("cpu"), torch.device("cpu")
    return request.getfixturevalue(f"{request.param}_path")


@pytest.fixture
def cuda_path(monkeypatch):
    """On the GPU, or else emulated."""
    if torch.cuda.is_available():
        return kernels_of("cuda"), torch.device("cuda", 0)
    if not (find_spec("cuda") and shutil.which("g++")):
        pytest.skip("emulating CUDA takes cuda-bindings and g++")
    from support import emulator

    from dusknet.kernels.cuda import driver

    monkeypatch.setattr(driver, "bind", emulator.bind)
    monkeypatch.setattr(driver, "chip", lambda _: driver.Chip(capability=90, multiprocessors=2))
    return kernels_of("cuda"), torch.device("cpu")


@pytest.fixture
def turing_path(cuda_path, monkeypatch):
    monkeypatch.setattr("dusknet.kernels.cuda.convolution._FIRST_WITH_AND", 1000)
    return cuda_path

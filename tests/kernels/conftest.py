import pytest
import torch

from dusknet.kernels.backend import import_backend


@pytest.fixture(params=["cpu", "cuda", "turing"])
def binary_path(request):
    """Each backend that has binary kernels, with the device that holds its buffers."""
    if request.param == "cpu":
        return import_backend("cpu"), torch.device("cpu")
    return request.getfixturevalue(f"{request.param}_path")


@pytest.fixture
def turing_path(cuda_path, monkeypatch):
    """The CUDA backend, forced to use the XOR instruction that Turing needs."""
    monkeypatch.setattr("dusknet.kernels.cuda.conv_direct._FIRST_WITH_AND", 1000)
    return cuda_path

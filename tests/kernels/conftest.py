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


@pytest.fixture
def force_tile(cuda_path, monkeypatch):
    """A function that forces a tile shape. The GPU has one SM, so a block reuses its stages."""
    from dusknet.kernels.cuda import conv_tma, convolution, driver

    gpu = driver.get_gpu_info(cuda_path[1])._replace(multiprocessors=1)
    if gpu.capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(driver, "get_gpu_info", lambda _: gpu)
    monkeypatch.setattr(convolution, "choose_fastest", lambda _, names, *rest: names[0])
    return lambda tile: monkeypatch.setattr(conv_tma, "_TILES", [tile])


@pytest.fixture
def force_mma(cuda_path, monkeypatch):
    """A function that forces a tile of conv_mma.cu, on one SM of this capability or less."""
    from dusknet.kernels.cuda import conv_mma, conv_tma, convolution, driver

    real = driver.get_gpu_info(cuda_path[1])

    def force(tile, capability):
        gpu = real._replace(capability=min(capability, real.capability), multiprocessors=1)
        monkeypatch.setattr(driver, "get_gpu_info", lambda _: gpu)
        monkeypatch.setattr(conv_tma, "_TILES", [])
        monkeypatch.setattr(conv_mma, "_TILES", [tile])
        monkeypatch.setattr(convolution, "choose_fastest", lambda _, names, *rest: names[0])

    return force

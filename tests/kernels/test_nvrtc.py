"""Compiling the CUDA kernels with NVRTC, which needs no GPU, and the disk cache of the results."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import int8_layers
from support.convolutions import random_case, run_conv

from dusknet.kernels.backend import import_backend
from dusknet.kernels.buffers import allocate_buffer
from dusknet.kernels.specs import ConvSpec, Rounding

pytest.importorskip("cuda.bindings")

from dusknet.kernels.cuda import conv_mma, conv_training, driver, nvrtc
from dusknet.kernels.cuda.epilogue import Epilogue

BITS = "bits.cu", {"Float": "Half"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DUSKNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100, 120])
def test_every_kernel_compiles(monkeypatch, capability):
    compiled = set()

    def compile_only(kernel, definitions, *_, **__):
        compiled.add(kernel)
        code = nvrtc.compile_cubin(kernel.split(":")[0], definitions, capability)
        assert code.startswith(b"\x7fELF")
        return lambda: None

    monkeypatch.setattr(
        driver, "get_gpu_info", lambda _: driver.GpuInfo(capability, multiprocessors=1)
    )
    monkeypatch.setattr(driver, "bind", compile_only)
    for encode in "encode_im2col_tensor_map", "encode_weight_tensor_map":
        monkeypatch.setattr(driver, encode, lambda *_: bytes(driver.TENSOR_MAP_BYTES))
    monkeypatch.setattr(
        "dusknet.kernels.cuda.convolution.choose_fastest", lambda _, names, *rest: names[0]
    )
    path = import_backend("cuda"), torch.device("cpu")
    conv, x = random_case(7)
    run_conv(path, conv, x, packed=True)
    run_conv(path, conv, x, torch.float16, packed=True)
    rounded = replace(conv, rounding=Rounding(conv.bias, conv.scale))
    run_conv(path, rounded, x, torch.float16, packed=True)
    first = ConvSpec(np.ones((8, 3, 3, 3), np.float32), *np.ones((2, 8), np.float32), (1, 1), 1)
    run_conv(path, first, torch.ones(1, 3, 4, 4).half(), packed=True)
    wide = ConvSpec(np.ones((128, 3, 3, 64), bool), *np.ones((2, 128), np.float32), (1, 1), 1)
    run_conv(path, wide, torch.ones(1, 2, 16, 16).int(), packed=True)
    path[0].pool_bits(x, x, 1, (1, 1), 0)
    fp16 = allocate_buffer((1, 8, 4, 4), torch.float16, x.device)
    floats = replace(first, weight=np.ones((8, 3, 3, 8), np.float32), activation="mish")
    for conv in floats, replace(floats, weight=floats.weight[..., :1], depthwise=True):
        path[0].conv(conv, fp16, fp16, fp16, None)
    epilogue = Epilogue(floats, fp16, fp16, fp16, None)
    for pixels in 1, 10**6:  # The tiles for small layers split K.
        gpu = driver.GpuInfo(capability, multiprocessors=80)
        tile = conv_mma.shortlist_tiles(wide, fp16.dtype, pixels, gpu)[0]
        conv_mma.convolve(tile, floats, fp16, epilogue)
    for case in "direct", "depthwise":
        int8, levels = int8_layers.make_layer(case, 3, path)
        int8_layers.run_layer(int8, levels, levels, levels, path=path)
    path[0].conv(
        replace(first, pool_size=3),
        path[0].allocate_input((1, 3, 8, 8), x.device, 1),
        None,
        fp16,
        None,
    )
    square = torch.ones(32, 32, 1, 1).half()
    if conv_training.can_convolve(square, (1, 1), 0):
        conv_training.convolve(square, square, square, (1, 1), 0)
    path[0].make_output_copier([fp16.float()])
    path[0].resample(fp16, fp16, 3, (1, 1), 2, 1)
    path[0].detection.make_image_writer(fp16).load(fp16)
    path[0].detection.make_box_selector((1, 1, 1), x.device)

    sources = {path.name for path in nvrtc.SOURCES.glob("*.cu")}
    hopper_only = set() if capability == 90 else {"conv_direct_wgmma.cu", "conv_tma.cu"}
    assert {kernel.split(":")[0] for kernel in compiled} == sources - hopper_only


def test_cached_code_is_not_compiled_again(monkeypatch):
    code = nvrtc.compile_cubin(*BITS, 90)
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.compile_cubin(*BITS, 90) == code


def test_a_damaged_cache_is_rewritten(cache):
    code = nvrtc.compile_cubin(*BITS, 90)
    (path,) = cache.iterdir()
    intact = path.read_bytes()
    path.write_bytes(intact[:-9])
    assert nvrtc.compile_cubin(*BITS, 90) == code and path.read_bytes() == intact


def test_compiling_works_without_a_writable_cache(cache):
    cache.write_text("not a folder")
    assert nvrtc.compile_cubin(*BITS, 90).startswith(b"\x7fELF")

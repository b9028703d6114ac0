"""Loading and launching kernels through the CUDA driver, on PyTorch's context and streams."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import Structure, addressof, c_void_p, string_at
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver
from torch import Tensor

from dusknet.devices import get_raw_stream
from dusknet.kernels.cuda.nvrtc import HOPPER, Definitions, compile_cubin

TENSOR_MAP_BYTES = 128


class GpuInfo(NamedTuple):
    capability: int
    multiprocessors: int


def get_gpu_info(device: torch.device) -> GpuInfo:
    properties = torch.cuda.get_device_properties(device)
    return GpuInfo(10 * properties.major + properties.minor, properties.multi_processor_count)


def bind(
    kernel: str,
    definitions: Definitions,
    device: torch.device,
    blocks: int,
    threads: int,
    args: Structure,
    shared_bytes: int = 0,
    *,
    pdl: bool = False,
) -> Callable[[], None]:
    """Return a function that launches `kernel`, which is named as "file.cu:function".

    Every launch reads `args` anew, so the caller may change its fields between launches.
    With `pdl` (programmatic dependent launch), the kernel must call `wait_for_previous_kernels`.
    """
    source, name = kernel.split(":")
    context, module = _load(source, tuple(definitions.items()), device)
    function = _check(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if pdl and get_gpu_info(device).capability >= HOPPER:
        attr = driver.CUlaunchAttribute()
        attr.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attr.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attr], 1

    def launch() -> None:
        pointer = c_void_p(addressof(args))
        config.hStream = get_raw_stream(device)
        driver.cuCtxPushCurrent(context)  # This thread may have no context, or another GPU's.
        (status,) = driver.cuLaunchKernelEx(config, function, addressof(pointer), 0)
        driver.cuCtxPopCurrent()
        _check(status)

    return launch


def preload(source: str, variants: Iterable[Definitions], device: torch.device) -> None:
    """Compile and load several variants of `source` in parallel, so `bind` finds them cached."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda each: _load(source, tuple(each.items()), device), variants))


def encode_im2col_tensor_map(
    x: Tensor, size: int, stride: tuple[int, int], padding: int, pixels: int, tile_k: int
) -> bytes:
    """Return a TMA descriptor for im2col loads from `x`, each `pixels` by `tile_k` channels."""
    images, channels, height, width = x.shape
    byte_strides = (x.stride(axis) * x.element_size() for axis in (3, 2, 0))
    result = driver.cuTensorMapEncodeIm2col(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        x.data_ptr(),
        [*map(driver.cuuint64_t, (channels, width, height, images))],
        [*map(driver.cuuint64_t, byte_strides)],
        [-padding] * 2,
        [padding + 1 - size] * 2,
        tile_k,
        pixels,
        [*map(driver.cuuint32_t, (1, stride[1], stride[0], 1))],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tile_k}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return string_at(_check(*result).getPtr(), TENSOR_MAP_BYTES)


@cache
def _load(
    source: str, definitions: tuple[tuple[str, int | str], ...], device: torch.device
) -> tuple[Any, Any]:
    """Compile and load `source`, and return the device's CUDA context and the module."""
    code = compile_cubin(source, dict(definitions), get_gpu_info(device).capability)
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # A thread gets a context on its first CUDA call.
        return _check(*driver.cuCtxGetCurrent()), _check(*driver.cuModuleLoadData(code))


def _check(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return result

"""Loading and launching kernels through the CUDA driver, on PyTorch's context and streams."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import Structure, addressof, c_void_p, string_at
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from dusknet.devices import get_raw_stream
from dusknet.kernels.cuda.architecture import HOPPER, GpuInfo, apply_limit
from dusknet.kernels.cuda.nvrtc import Definitions, compile_cubin

TENSOR_MAP_BYTES = 128


def get_gpu_info(device: torch.device) -> GpuInfo:
    """Return what the kernels may use, which is less than the GPU has under DUSKNET_GPU_ARCH."""
    return apply_limit(_get_hardware(device))


def is_limited(device: torch.device) -> bool:
    return device.type == "cuda" and get_gpu_info(device) != _get_hardware(device)


@cache
def _get_hardware(device: torch.device) -> GpuInfo:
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
    gpu = get_gpu_info(device)
    context, module = _load(source, tuple(definitions.items()), gpu.capability, device)
    function = _check(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check(*driver.cuFuncSetAttribute(function, limit, shared_bytes))
    if is_limited(device):
        # Make only as many blocks resident as the older GPU's shared memory would hold.
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        percent = 100 * gpu.shared_bytes // _get_hardware(device).shared_bytes
        _check(*driver.cuFuncSetAttribute(function, carveout, percent))

    config = driver.CUlaunchConfig()
    config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if pdl and gpu.capability >= HOPPER:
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


def preload(variants: Iterable[tuple[str, Definitions]], device: torch.device) -> None:
    """Compile and load several (source, macros) in parallel, so that `bind` finds them cached."""
    capability = get_gpu_info(device).capability
    jobs = [(source, tuple(macros.items()), capability, device) for source, macros in variants]
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda each: _load(*each), jobs))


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
        *_list_tensor_map_modes(tile_k),
    )
    return string_at(_check(*result).getPtr(), TENSOR_MAP_BYTES)


def encode_weight_tensor_map(weight: Tensor, tile_n: int, tile_k: int) -> bytes:
    """Return a TMA descriptor for loads from channels-last weights, `tile_n` filters at a time.

    In each group of 32 filters, filter 8a + 2b + c becomes the tile's row 8b + 2a + c.
    """
    filters, depth = len(weight), weight[0].numel()
    byte_strides = (step * depth * weight.element_size() for step in (1, 8, 2, 32))
    result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        5,
        weight.data_ptr(),
        [*map(driver.cuuint64_t, (depth, 2, 4, 4, filters // 32))],
        [*map(driver.cuuint64_t, byte_strides)],
        [*map(driver.cuuint32_t, (tile_k, 2, 4, 4, tile_n // 32))],
        [driver.cuuint32_t(1)] * 5,
        *_list_tensor_map_modes(tile_k),
    )
    return string_at(_check(*result).getPtr(), TENSOR_MAP_BYTES)


def _list_tensor_map_modes(tile_k: int) -> tuple[Any, ...]:
    return (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tile_k}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@cache
def _load(
    source: str, macros: tuple[tuple[str, int | str], ...], capability: int, device: torch.device
) -> tuple[Any, Any]:
    """Compile and load `source`, and return the device's CUDA context and the module."""
    definitions = dict(macros, CAPABILITY=capability)
    code = compile_cubin(source, definitions, _get_hardware(device).capability)
    with torch.cuda.device(device):
        # A thread gets a context on its first CUDA call. This call is legal in a graph's capture.
        torch.cuda.mem_get_info()
        return _check(*driver.cuCtxGetCurrent()), _check(*driver.cuModuleLoadData(code))


def _check(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return result

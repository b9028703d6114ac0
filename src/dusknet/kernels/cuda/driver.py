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
from dusknet.kernels.cuda.nvrtc import HOPPER, Definitions, cubin

WINDOWS_BYTES = 128


class Chip(NamedTuple):
    capability: int
    multiprocessors: int


def chip(device: torch.device) -> Chip:
    found = torch.cuda.get_device_properties(device)
    return Chip(10 * found.major + found.minor, found.multi_processor_count)


def bind(
    kernel: str,
    definitions: Definitions,
    device: torch.device,
    blocks: int,
    threads: int,
    job: Structure,
    shared_bytes: int = 0,
    *,
    early: bool = False,
) -> Callable[[], None]:
    """A call of `kernel`, named as `file.cu:function`, whose one argument is `job` as it is then.

    An `early` kernel may start while the one before it runs, and must `await_earlier_kernels`.
    """
    source, name = kernel.split(":")
    context, module = _load(source, tuple(definitions.items()), device)
    function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.blockDimX, shape.sharedMemBytes = blocks, threads, shared_bytes
    shape.gridDimY = shape.gridDimZ = shape.blockDimY = shape.blockDimZ = 1
    if early and chip(device).capability >= HOPPER:
        wish = driver.CUlaunchAttribute()
        wish.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        wish.value.programmaticStreamSerializationAllowed = 1
        shape.attrs, shape.numAttrs = [wish], 1

    def launch() -> None:
        arguments = c_void_p(addressof(job))
        shape.hStream = get_raw_stream(device)
        driver.cuCtxPushCurrent(context)  # this thread may have none, or another GPU's
        (status,) = driver.cuLaunchKernelEx(shape, function, addressof(arguments), 0)
        driver.cuCtxPopCurrent()
        _checked(status)

    return launch


def preload(source: str, variants: Iterable[Definitions], device: torch.device) -> None:
    """Compile on all cores what `bind` would compile one by one."""
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(lambda each: _load(source, tuple(each.items()), device), variants))


def encode_im2col_tensor_map(
    x: Tensor, size: int, stride: tuple[int, int], padding: int, pixels: int, depth: int
) -> bytes:
    """For Hopper's copy engine, which then fetches so many `pixels` by `depth` channels at once."""
    images, channels, height, width = x.shape
    steps = (x.stride(axis) * x.element_size() for axis in (3, 2, 0))
    described = driver.cuTensorMapEncodeIm2col(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        4,
        x.data_ptr(),
        [*map(driver.cuuint64_t, (channels, width, height, images))],
        [*map(driver.cuuint64_t, steps)],
        [-padding] * 2,
        [padding + 1 - size] * 2,
        depth,
        pixels,
        [*map(driver.cuuint32_t, (1, stride[1], stride[0], 1))],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * depth}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return string_at(_checked(*described).getPtr(), WINDOWS_BYTES)


@cache
def _load(
    source: str, definitions: tuple[tuple[str, int | str], ...], device: torch.device
) -> tuple[Any, Any]:
    """The device's context, and the module."""
    code = cubin(source, dict(definitions), chip(device).capability)
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # a thread has no context before its first CUDA call
        return _checked(*driver.cuCtxGetCurrent()), _checked(*driver.cuModuleLoadData(code))


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return result

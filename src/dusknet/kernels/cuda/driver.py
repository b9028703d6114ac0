"""Loading and launching kernels through the CUDA driver, on PyTorch's context and streams."""

from collections.abc import Callable
from ctypes import Structure, addressof, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from dusknet.kernels.cuda.nvrtc import Definitions, cubin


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
) -> Callable[[], None]:
    """A call of `kernel`, named as `file.cu:function`, whose one argument is `job`."""
    source, name = kernel.split(":")
    module = _load(source, tuple(definitions.items()), device)
    function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(*driver.cuFuncSetAttribute(function, limit, shared_bytes))

    def launch() -> None:
        arguments = c_void_p(addressof(job))
        stream = driver.CUstream(torch.cuda.current_stream(device).cuda_stream)
        shape = blocks, 1, 1, threads, 1, 1, shared_bytes
        _checked(*driver.cuLaunchKernel(function, *shape, stream, addressof(arguments), 0))

    return launch


@cache
def _load(source: str, definitions: tuple[tuple[str, int | str], ...], device: torch.device) -> Any:
    code = cubin(source, dict(definitions), chip(device).capability)
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # a thread has no context before its first CUDA call
        return _checked(*driver.cuModuleLoadData(code))


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}")
    return result

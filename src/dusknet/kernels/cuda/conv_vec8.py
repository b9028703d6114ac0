"""The launchers of conv_vec8.cu: depthwise convolution, and cuDNN's with our ending."""

from collections.abc import Callable
from ctypes import Structure, c_int, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import WORD, Launch, round_up
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueStruct
from dusknet.kernels.cuda.structs import VEC8, Divisor, Map, flat_grid
from dusknet.kernels.cuda.weights import laid_out
from dusknet.kernels.specs import ConvSpec


class _Convolution(Structure):
    _fields_ = (
        *(("ending", EpilogueStruct), ("input", Map), ("weights", c_void_p), ("octets", Divisor)),
        *((name, c_int) for name in ("height", "width", "rows", "columns", "padding")),
    )


def depthwise(filters: ConvSpec, x: Tensor, ending: Epilogue) -> Launch:
    weights = laid_out(filters, x.device, _by_octet)
    job = _Convolution(ending.fields, Map.of(x), weights.data_ptr(), _octets(ending))
    job.height, job.width = x.shape[2:]
    job.rows, job.columns, job.padding = *filters.stride, filters.padding
    call = _bind(job, ending, filters.size, x.device)
    return Launch("CUDA depthwise", call, [weights, *ending.constants])


def by_cudnn(filters: ConvSpec, x: Tensor, ending: Epilogue) -> Launch:
    weights = laid_out(filters, x.device, _as_pytorchs, x.dtype)
    job = _Convolution(ending.fields, octets=_octets(ending))
    finish = _bind(job, ending, 0, x.device)

    def call() -> None:
        sums = F.conv2d(x, weights, None, filters.stride, filters.padding)
        sums = sums.contiguous(memory_format=torch.channels_last)
        job.input = Map.of(sums)
        finish()

    return Launch("cuDNN, then CUDA", call, ending.constants)


def _octets(ending: Epilogue) -> Divisor:
    """The spare bits of a word of signs must be cleared too."""
    multiple = WORD if ending.definitions["WRITES_SIGNS"] else VEC8
    return Divisor.of(round_up(ending.fields.filters, multiple) // VEC8)


def _bind(
    job: _Convolution, ending: Epilogue, size: int, device: torch.device
) -> Callable[[], None]:
    grid = flat_grid(ending.fields.pixels.count * job.octets.value)
    definitions = ending.defined_for(VEC8 * job.octets.value) | {"SIZE": size}
    return driver.bind("conv_vec8.cu:convolve", definitions, device, *grid, job, early=True)


def _by_octet(weight: Tensor) -> Tensor:
    whole = F.pad(weight.flatten(1), (0, 0, 0, -len(weight) % WORD))
    return whole.unflatten(0, (-1, VEC8)).mT.contiguous()


def _as_pytorchs(weight: Tensor, dtype: torch.dtype) -> Tensor:
    whole = F.pad(weight, (0, 0) * 3 + (0, -len(weight) % VEC8))
    return whole.to(dtype).permute(0, 3, 1, 2)

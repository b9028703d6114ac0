"""Choosing a convolution's kernel, and laying out its constants."""

from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import Launch, allocate, count_words, include_halo
from dusknet.kernels.cpu import depthwise, direct, first_layer, winograd, xnor
from dusknet.kernels.cpu.epilogue import CURVES, Job
from dusknet.kernels.cpu.jobs import Map
from dusknet.kernels.cpu.threads import Calls
from dusknet.kernels.cpu.vectors import FEATURES, HALF, LANES
from dusknet.kernels.specs import ConvSpec, pad_filters
from dusknet.kernels.xnor_tables import tabulate_base_sums, tabulate_max_mismatches

_NAMES = {
    "+avx512vpopcntdq": "AVX-512 VPOPCNTDQ",
    "+avx512f": "AVX-512",
    "+avx2": "AVX2",
    "+neon": "NEON",
}
INSTRUCTIONS = next((name for flag, name in _NAMES.items() if flag in FEATURES), "baseline")
_FEWEST_FOR_WINOGRAD = 32  # channels and filters, below which the transforms cost too much
_MOST_FOR_WINOGRAD = 512**2  # their product: its weights take four times the memory
_SMALLEST_SIDE_FOR_WINOGRAD = 7
# Plans for different batch sizes share their weights.
_laid_out: WeakKeyDictionary[ConvSpec, dict[tuple[bool, int], Tensor]] = WeakKeyDictionary()


def convolve(
    filters: ConvSpec,
    x: Tensor,
    residual: Tensor | None,
    floats: Tensor | None,
    signs: Tensor | None,
) -> Launch:
    """Write either output, or both."""
    by_winograd = signs is None and _suits_winograd(filters, x)
    abreast = 1 if signs is not None else _pixels_abreast(filters, x, residual, floats)
    if (by_winograd, abreast) not in (known := _laid_out.setdefault(filters, {})):
        laid = winograd.transformed(filters.weight) if by_winograd else _by_tap(filters, abreast)
        known[by_winograd, abreast] = laid

    image, channel, row, column = x.stride()
    corner = include_halo(x, filters.padding).data_ptr()
    windows = Map(corner, image, channel, row * filters.stride[0], column * filters.stride[1])
    taps = np.indices(_window(filters, abreast), np.intp).reshape(3, -1)
    offsets = np.array([row, column, channel], np.intp) @ taps
    signs_only = filters.binary and floats is None and residual is None
    kinds, table = (tabulate_max_mismatches if signs_only else tabulate_base_sums)(
        filters, *x.shape[2:]
    )
    activation = filters.activation if filters.head_activation is None else "blend"
    by_filter = (
        table if filters.head_activation is None else np.tile(filters.head_activation, abreast),
        np.tile(filters.scale, abreast),
        np.tile(filters.bias, abreast),
    )
    table, gain, bias = (pad_filters(each, LANES) for each in by_filter)
    tables = map(_aligned, (kinds * table.shape[1], table, gain, bias))
    constants = [_aligned(offsets), known[by_winograd, abreast], *tables]

    height, width = filters.output_size(*x.shape[2:])
    places = windows, Map.of(residual), Map.of(floats), Map.of(signs)
    job = Job._make(
        (
            *(len(x), height, width // abreast, filters.count * abreast),
            *(each._replace(column=each.column * abreast) for each in places),
            x.shape[1] if by_winograd else len(offsets),
            *(filters.slope, CURVES.index(activation)),
            *(constant.data_ptr() for constant in constants),
        )
    )
    module, name = (winograd, "Numba Winograd") if by_winograd else (_kernel(filters, job), "Numba")
    parts = winograd.block_count(job) if by_winograd else len(x) * height * -(-job.filters // LANES)
    return Launch(f"{name} {INSTRUCTIONS}", Calls.of(module.convolve, job, parts), constants)


def _kernel(filters: ConvSpec, job: Job) -> ModuleType:
    if filters.binary or filters.depthwise:
        return xnor if filters.binary else depthwise
    return first_layer if first_layer.takes(job) else direct


def _pixels_abreast(filters: ConvSpec, x: Tensor, *outputs: Tensor | None) -> int:
    """With few filters, neighbouring pixels share a vector as if they were one with more."""
    lanes = LANES if filters.depthwise else HALF
    abreast, (_, width) = lanes // filters.count, filters.output_size(*x.shape[2:])
    if filters.binary or lanes % filters.count or width % abreast:
        return 1
    if filters.depthwise and (filters.stride[1] > 1 or x.stride(3) != filters.count):
        return 1
    return abreast if all(y is None or y.stride(3) == filters.count for y in outputs) else 1


def _window(filters: ConvSpec, abreast: int) -> tuple[int, int, int]:
    """Its height, width and depth, in words or floats."""
    size, channels = filters.size, filters.weight.shape[-1]
    wider = 0 if filters.depthwise else (abreast - 1) * filters.stride[1]
    return size, size + wider, count_words(channels) if filters.binary else channels


def _suits_winograd(filters: ConvSpec, x: Tensor) -> bool:
    channels, geometry = filters.weight.shape[-1], (filters.size, filters.stride, filters.padding)
    return (
        not filters.binary
        and geometry == (3, (1, 1), 1)
        and min(channels, filters.count) >= _FEWEST_FOR_WINOGRAD
        and channels <= min(winograd.MOST_CHANNELS, _MOST_FOR_WINOGRAD // filters.count)
        and min(x.shape[2:]) >= _SMALLEST_SIDE_FOR_WINOGRAD
    )


def _by_tap(filters: ConvSpec, abreast: int) -> Tensor:
    if filters.binary:
        weights: NDArray[Any] = filters.words()
    else:
        weights = np.zeros((abreast, filters.count, *_window(filters, abreast)), np.float32)
        for pixel, own in enumerate(weights):
            left = 0 if filters.depthwise else pixel * filters.stride[1]
            own[:, :, left : left + filters.size] = filters.weight
        weights = weights.reshape(abreast * filters.count, -1)
    return _aligned(
        pad_filters(weights.T, LANES).reshape(weights.shape[1], -1, LANES).swapaxes(0, 1)
    )


def _aligned(array: NDArray[Any]) -> Tensor:
    """A copy that, unlike NumPy's, starts on a cache line."""
    values = torch.from_numpy(array)
    return allocate(array.size, values.dtype, values.device).view(array.shape).copy_(values)

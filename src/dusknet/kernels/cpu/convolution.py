"""The choice of a CPU kernel for a convolution, and the layout of its weights and constants."""

from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import Launch, allocate, count_words, include_halo
from dusknet.kernels.cpu import depthwise, direct, first_layer, winograd, xnor
from dusknet.kernels.cpu.epilogue import ACTIVATIONS, Job
from dusknet.kernels.cpu.jobs import Buffer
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
# With fewer channels or filters, Winograd's transforms cost more than they save.
_WINOGRAD_MIN_CHANNELS = 32
# Winograd quadruples the weights' memory, so it is skipped if channels * filters exceeds this.
_WINOGRAD_MAX_PRODUCT = 512**2
_WINOGRAD_MIN_SIDE = 7
# A network that is compiled for several batch sizes keeps one copy of its rearranged weights.
_weight_cache: WeakKeyDictionary[ConvSpec, dict[tuple[bool, int], Tensor]] = WeakKeyDictionary()


def convolve(
    conv: ConvSpec, x: Tensor, residual: Tensor | None, out: Tensor | None, bits: Tensor | None
) -> Launch:
    """Prepare a convolution that writes floats to `out`, packed bits to `bits`, or both."""
    use_winograd = bits is None and _suits_winograd(conv, x)
    pixels = 1 if bits is not None else _count_pixels_per_vector(conv, x, residual, out)
    layouts, key = _weight_cache.setdefault(conv, {}), (use_winograd, pixels)
    if key not in layouts:
        layouts[key] = (
            winograd.transform_weights(conv.weight) if use_winograd else _lay_out(conv, pixels)
        )

    image, channel, row, column = x.stride()
    corner = include_halo(x, conv.padding).data_ptr()
    windows = Buffer(corner, image, channel, row * conv.stride[0], column * conv.stride[1])
    taps = np.indices(_measure_window(conv, pixels), np.intp).reshape(3, -1)
    offsets = np.array([row, column, channel], np.intp) @ taps
    bits_only = conv.binary and out is None and residual is None
    tabulate = tabulate_max_mismatches if bits_only else tabulate_base_sums
    table_rows, table = tabulate(conv, *x.shape[2:])
    activation = conv.activation
    if conv.head_activation is not None:
        activation, table = "head", np.tile(conv.head_activation, pixels)
    by_filter = table, np.tile(conv.scale, pixels), np.tile(conv.bias, pixels)
    table, scale, bias = (pad_filters(each, LANES) for each in by_filter)
    tables = map(_copy_aligned, (table_rows * table.shape[1], table, scale, bias))
    constants = [_copy_aligned(offsets), layouts[key], *tables]

    height, width = conv.infer_output_size(*x.shape[2:])
    buffers = windows, Buffer.of(residual), Buffer.of(out), Buffer.of(bits)
    job = Job._make(
        (
            *(len(x), height, width // pixels, conv.count * pixels),
            *(each._replace(column=each.column * pixels) for each in buffers),
            x.shape[1] if use_winograd else len(offsets),
            *(conv.slope, ACTIVATIONS.index(activation)),
            *(constant.data_ptr() for constant in constants),
        )
    )
    if use_winograd:
        calls = Calls.of(winograd.convolve, job, winograd.count_blocks(job))
        return Launch(f"Numba Winograd {INSTRUCTIONS}", calls, constants)
    parts = len(x) * height * -(-job.filters // LANES)
    calls = Calls.of(_choose_kernel(conv, job).convolve, job, parts)
    return Launch(f"Numba {INSTRUCTIONS}", calls, constants)


def _choose_kernel(conv: ConvSpec, job: Job) -> ModuleType:
    if conv.binary or conv.depthwise:
        return xnor if conv.binary else depthwise
    return first_layer if first_layer.supports(job) else direct


def _count_pixels_per_vector(conv: ConvSpec, x: Tensor, *outputs: Tensor | None) -> int:
    """Return how many adjacent output pixels to compute in one SIMD vector.

    If the filters cannot fill a vector, n pixels are treated as one pixel with n times the filters.
    """
    lanes = LANES if conv.depthwise else HALF
    _, width = conv.infer_output_size(*x.shape[2:])
    pixels = lanes // conv.count
    if conv.binary or lanes % conv.count or width % pixels:
        return 1
    if conv.depthwise and (conv.stride[1] > 1 or x.stride(3) != conv.count):
        return 1
    return pixels if all(y is None or y.stride(3) == conv.count for y in outputs) else 1


def _measure_window(conv: ConvSpec, pixels: int) -> tuple[int, int, int]:
    """Return the height, width and depth of the input that `pixels` adjacent outputs read."""
    size, channels = conv.size, conv.weight.shape[-1]
    wider = 0 if conv.depthwise else (pixels - 1) * conv.stride[1]
    return size, size + wider, count_words(channels) if conv.binary else channels


def _suits_winograd(conv: ConvSpec, x: Tensor) -> bool:
    channels = conv.weight.shape[-1]
    return (
        not conv.binary
        and (conv.size, conv.stride, conv.padding) == (3, (1, 1), 1)
        and min(channels, conv.count) >= _WINOGRAD_MIN_CHANNELS
        and channels <= min(winograd.MAX_CHANNELS, _WINOGRAD_MAX_PRODUCT // conv.count)
        and min(x.shape[2:]) >= _WINOGRAD_MIN_SIDE
    )


def _lay_out(conv: ConvSpec, pixels: int) -> Tensor:
    """Arrange weights as [group of 32 filters][tap][filter], each filter copied `pixels` times."""
    if conv.binary:
        weights: NDArray[Any] = conv.pack_weights()
    else:
        weights = np.zeros((pixels, conv.count, *_measure_window(conv, pixels)), np.float32)
        for pixel in range(pixels):
            left = 0 if conv.depthwise else pixel * conv.stride[1]
            weights[pixel, :, :, left : left + conv.size] = conv.weight
        weights = weights.reshape(pixels * conv.count, -1)
    by_tap = pad_filters(weights.T, LANES).reshape(weights.shape[1], -1, LANES)
    return _copy_aligned(by_tap.swapaxes(0, 1))


def _copy_aligned(array: NDArray[Any]) -> Tensor:
    """Copy `array` to memory that starts on a cache line, which NumPy does not guarantee."""
    values = torch.from_numpy(array)
    return allocate(array.size, values.dtype, values.device).view(array.shape).copy_(values)

"""The launcher of convolve.py and first_layer.py."""

import numpy as np
import torch
from torch import Tensor

from dusknet.kernels.cpu import convolve as kernel
from dusknet.kernels.cpu import first_layer
from dusknet.kernels.cpu.jobs import Map, threaded
from dusknet.kernels.cpu.vectors import FEATURES, LANES
from dusknet.kernels.filters import Filters, bases, most_misses, widened
from dusknet.kernels.maps import Launch, with_margin

FLOAT_TYPE = torch.float32
OUTPUT_CHANNEL_MULTIPLE = LANES
_NAMES = {
    "+avx512vpopcntdq": "AVX-512 VPOPCNTDQ",
    "+avx512f": "AVX-512",
    "+avx2": "AVX2",
    "+neon": "NEON",
}
INSTRUCTIONS = next((name for flag, name in _NAMES.items() if flag in FEATURES), "baseline")


def image_map(shape: tuple[int, ...], device: torch.device, margin: int) -> Tensor:
    """Channels first, so that a vector is neighbouring pixels."""
    images, channels, height, width = shape
    outer = images, channels, height + 2 * margin, width + 2 * margin
    whole = torch.zeros(outer, dtype=FLOAT_TYPE, device=device)
    return whole[..., margin : margin + height, margin : margin + width]


def convolve(
    filters: Filters,
    x: Tensor,
    residual: Tensor | None,
    floats: Tensor | None,
    signs: Tensor | None,
) -> Launch:
    """Write either output, or both."""
    image, channel, row, column = x.stride()
    corner = with_margin(x, filters.padding).data_ptr()
    windows = Map(corner, image, channel, row * filters.stride[0], column * filters.stride[1])
    taps = np.indices((filters.size, filters.size, x.shape[1]), np.intp).reshape(3, -1)
    offsets = np.array([row, column, channel], np.intp) @ taps

    weights = filters.words() if filters.binary else filters.weight.reshape(filters.count, -1)
    weights = widened(weights.T, LANES).reshape(len(offsets), -1, LANES).swapaxes(0, 1)
    signs_only = filters.binary and floats is None and residual is None
    kinds, table = (most_misses if signs_only else bases)(filters, *x.shape[2:])
    table, gain, bias = (widened(each, LANES) for each in (table, filters.gain, filters.bias))
    # Copies in PyTorch's memory, which unlike NumPy's starts on a cache line.
    constants = [
        torch.tensor(np.ascontiguousarray(array), device=x.device)
        for array in (offsets, weights, kinds * table.shape[1], table, gain, bias)
    ]
    job = kernel.Job(
        len(x),
        *filters.output_size(*x.shape[2:]),
        filters.count,
        windows,
        *(Map.of(residual), Map.of(floats), Map.of(signs)),
        len(offsets),
        filters.binary,
        float(filters.slope),
        *(constant.data_ptr() for constant in constants),
    )
    function = first_layer.convolve if first_layer.takes(job) else kernel.convolve
    return Launch(f"Numba {INSTRUCTIONS}", threaded(function, job), constants)

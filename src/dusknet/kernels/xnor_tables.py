"""The tables that the CPU's and the GPU's XNOR kernels both use.

Both kernels count mismatches, the bits in which an input window differs from a filter. The dot
product is `base - 2 * mismatches`, where `base` is the number of weights in the filter.
Taps (window positions) outside the image read 0 bits, which mean -1. For zero padding, `base` is
corrected for them. Output pixels that have the same taps outside the image form an edge class.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.kernels.specs import ConvSpec, Ints


class EdgeTable(NamedTuple):
    edge_classes: Ints  # For each output pixel, the row of `values` that applies to it.
    values: Ints  # The shape is (edge classes, filters).


def tabulate_base_sums(conv: ConvSpec, height: int, width: int) -> EdgeTable:
    """Return a table of `base`, the dot product that a window with no mismatches would give."""
    rows, columns = conv.infer_output_size(height, width)
    length = conv.weight[0].size
    if conv.pad_value == -1 or not conv.binary:
        values = np.full((1, conv.count), length, np.int32)
        return EdgeTable(np.zeros(rows * columns, np.int32), values)

    down, row_classes = _mask_taps(conv, height, rows, conv.stride[0])
    across, column_classes = _mask_taps(conv, width, columns, conv.stride[1])
    outside = ~(down[:, None, :, None] & across[None, :, None, :]).reshape(-1, conv.size**2)
    tap_sums = 2 * np.count_nonzero(conv.weight, axis=-1) - conv.weight.shape[-1]
    values = length + outside @ tap_sums.reshape(conv.count, -1).T
    edge_classes = row_classes[:, None] * len(across) + column_classes
    return EdgeTable(edge_classes.ravel().astype(np.int32), values.astype(np.int32))


def tabulate_max_mismatches(conv: ConvSpec, height: int, width: int) -> EdgeTable:
    """Return a table of the highest mismatch count at which each filter's output bit is still 1."""
    edge_classes, base = tabulate_base_sums(conv, height, width)
    return EdgeTable(edge_classes, (base - _find_thresholds(conv)) // 2)


@np.errstate(over="ignore", invalid="ignore")
def _find_thresholds(conv: ConvSpec) -> Ints:
    """Return the lowest dot product at which each filter's output bit is 1.

    Rounding to fp16 rules out a formula, but it keeps the order of the sums, so this bisects.
    """
    length = conv.weight[0].size
    low, high = (np.full(conv.count, end, np.int32) for end in (-length, length + 1))
    while (low < high).any():
        sums = middle = (low + high) // 2
        if conv.rounding:
            sums = (conv.rounding.magnitude * middle).astype(np.float16) - conv.rounding.mean
        is_set = (conv.scale.astype(np.float64) * sums + conv.bias >= 0) | (conv.slope == 0)
        low, high = np.where(is_set, low, middle + 1), np.where(is_set, middle, high)
    return high


def _mask_taps(
    conv: ConvSpec, side: int, outputs: int, stride: int
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Along one axis, find which of each output's taps lie inside the image.

    Return the distinct Boolean masks, and the index of each output's mask.
    """
    positions = np.arange(outputs)[:, None] * stride - conv.padding + np.arange(conv.size)
    masks, indices = np.unique((positions >= 0) & (positions < side), axis=0, return_inverse=True)
    return masks, indices.ravel()

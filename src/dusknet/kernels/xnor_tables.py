"""The tables that the CPU's and the GPU's XNOR kernels share.

Both count `misses`, the bits in which a window differs from a filter. The margin's clear bits read
as -1, so the sum of products is `base - 2 * misses`, where `base` is the filter's length plus
whatever turns that -1 into 0 for the taps that hang over the edge. Pixels with the same overhang
are of one kind, and share a row of the table.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.kernels.specs import ConvSpec, Ints


class EdgeTable(NamedTuple):
    kinds: Ints
    """For each output pixel, its row of `values`."""
    values: Ints
    """(kinds, filters)"""


def tabulate_base_sums(filters: ConvSpec, height: int, width: int) -> EdgeTable:
    """For an input of this size, the sum of a window that has no misses."""
    rows, columns = filters.output_size(height, width)
    length = filters.weight[0].size
    if filters.pad_value == -1 or not filters.binary:
        values = np.full((1, filters.count), length, np.int32)
        return EdgeTable(np.zeros(rows * columns, np.int32), values)

    down, row_kinds = _taps_inside(filters, height, rows, filters.stride[0])
    across, column_kinds = _taps_inside(filters, width, columns, filters.stride[1])
    overhang = ~(down[:, None, :, None] & across[None, :, None, :]).reshape(-1, filters.size**2)
    tap_sums = 2 * np.count_nonzero(filters.weight, axis=-1) - filters.weight.shape[-1]
    values = length + overhang @ tap_sums.reshape(filters.count, -1).T
    kinds = row_kinds[:, None] * len(across) + column_kinds
    return EdgeTable(kinds.ravel().astype(np.int32), values.astype(np.int32))


def tabulate_max_mismatches(filters: ConvSpec, height: int, width: int) -> EdgeTable:
    """The most misses for which y is not negative: batch norm, activation and sign in one int."""
    beyond = filters.weight[0].size + 1  # no sum comes this far from 0
    always = (filters.slope == 0) | ((filters.scale == 0) & (filters.bias >= 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        least_sum = np.ceil(-filters.bias.astype(np.float64) / filters.scale)
    least_sum = np.where(always, -beyond, np.nan_to_num(least_sum, nan=beyond))
    kinds, base = tabulate_base_sums(filters, height, width)
    return EdgeTable(kinds, (base - least_sum.clip(-beyond, beyond).astype(np.int32)) // 2)


def _taps_inside(
    filters: ConvSpec, side: int, outputs: int, stride: int
) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Along one axis: the distinct patterns of taps that lie in the image, and each output's."""
    place = np.arange(outputs)[:, None] * stride - filters.padding + np.arange(filters.size)
    patterns, which = np.unique((place >= 0) & (place < side), axis=0, return_inverse=True)
    return patterns, which.ravel()

"""Greedy non-maximum suppression (NMS). Its reference is `ops.nms.suppress_in_tiles`."""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.cpu.jobs import compile_once, helper, inlined, kernel

Floats = NDArray[np.float32]
_SIGNATURE = numba.float32[:, ::1], numba.intp[::1], numba.float32, numba.float32
_ZERO, _HALF, _TINY = np.float32(0), np.float32(0.5), np.float32(1e-30)


def suppress(boxes: Tensor, groups: Tensor, thresh: float, beta: float | None) -> Tensor:
    """Return a mask of the survivors among boxes that are sorted by group, and then best first."""
    ids = groups.numpy()
    group_ends = ids.searchsorted(ids, "right")
    columns = np.ascontiguousarray(boxes.numpy().T)
    exponent = np.float32(math.nan if beta is None else beta)
    return torch.from_numpy(_compile()(columns, group_ends, np.float32(thresh), exponent))


@cache
def _compile() -> Any:
    compile_once(_suppress, _SIGNATURE)
    return _suppress


@kernel
def _suppress(columns: Floats, group_ends: NDArray[np.intp], thresh: float, beta: float) -> Any:
    keep, overlaps = np.ones(len(group_ends), np.bool_), np.empty(len(group_ends), np.float32)
    for box, end in enumerate(group_ends):
        if not keep[box]:
            continue
        _compute_ious(columns, box, end, overlaps)
        keep_worse = keep[box + 1 : end]
        if not math.isnan(beta):
            for i in range(len(keep_worse)):
                if overlaps[i] > thresh:  # The penalty is slow, and can only lower the overlap.
                    overlaps[i] -= _compute_distance_penalty(columns, box, box + 1 + i) ** beta
        for i in range(len(keep_worse)):
            keep_worse[i] &= not overlaps[i] > thresh
    return keep


@helper
def _compute_ious(columns: Floats, box: int, end: int, out: Floats) -> None:
    """Write the IoU of `box` with each later box up to `end`, in a loop that LLVM vectorises."""
    x, y, w, h = columns[:, box]
    later = slice(box + 1, end)
    xs, ys, ws, hs = columns[0, later], columns[1, later], columns[2, later], columns[3, later]
    for i in range(len(xs)):
        intersection = _overlap(x, w, xs[i], ws[i]) * _overlap(y, h, ys[i], hs[i])
        union = w * h + ws[i] * hs[i] - intersection
        out[i] = intersection / union if intersection > 0 else _ZERO


@helper
def _compute_distance_penalty(columns: Floats, a: int, b: int) -> Any:
    x, y, w, h = columns
    across, down = _hull(x[a], w[a], x[b], w[b]), _hull(y[a], h[a], y[b], h[b])
    dx, dy = x[a] - x[b], y[a] - y[b]
    return (dx * dx + dy * dy) / max(across * across + down * down, _TINY)


@inlined
def _overlap(a: Any, a_size: Any, b: Any, b_size: Any) -> Any:
    """Return the length that two intervals share, given their centres and sizes."""
    a_half, b_half = a_size * _HALF, b_size * _HALF
    return max(min(a + a_half, b + b_half) - max(a - a_half, b - b_half), _ZERO)


@inlined
def _hull(a: Any, a_size: Any, b: Any, b_size: Any) -> Any:
    """Return the length of the shortest interval that holds both."""
    a_half, b_half = a_size * _HALF, b_size * _HALF
    return max(a + a_half, b + b_half) - min(a - a_half, b - b_half)

"""The transforms of Winograd's minimal filtering, for 3x3 filters and 4x4 output tiles.

With stride 1, a tile takes 36 multiplications where direct convolution takes 144. With stride 2,
each axis is split into its even and its odd pixels, and a tile takes 81.

The method is exact for int8 layers with stride 1. Their inputs and weights are transformed without
the division by the denominator, and then fit 16 bits. The 32-bit sums may wrap around, and
`divide_exactly` still recovers the result from them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from dusknet.kernels.buffers import allocate
from dusknet.kernels.cpu.codegen import Value
from dusknet.kernels.specs import MAX_ACTIVATION, ConvSpec, pad_filters

SIDE = 4
MATRICES = 6  # Along one axis, the points use this many different sums of the three weights.
# With stride 1, the denominator of both axes is 24 * 24, or 9 << 6. An odd number has an inverse
# modulo 2 ** 32, so only the shift loses any of a sum's bits.
_ODD_FACTOR, _SHIFT = 9, 6

Line = Sequence[Value]


class _Algorithm(NamedTuple):
    """Minimal filtering along one axis. It has as many points as inputs."""

    # There is one input transform for each phase, which is every stride-th pixel.
    transform_phases: Sequence[Callable[[Line], Line]]
    transform_output: Callable[[Line], Line]
    from_taps: NDArray[Any]  # The filter transform. Any further points reuse its last row.
    denominator: int  # The filter transform is to be divided by this.
    span: int
    min_side: int  # On a smaller output, direct convolution is faster.
    large_block: int  # The tiles in a block if the weights must be read again for every block.


def _transform_dense_input(d: Line) -> Line:
    """F(4, 3), at the interpolation points 0, 1, -1, 2, -2 and infinity."""
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    far_even, far_odd = d[4] - d[2], d[3] - d[1]
    middle = even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd
    return far_even - 4 * (d[2] - d[0]), *middle, d[5] - d[3] - 4 * far_odd


def _transform_dense_output(m: Line) -> Line:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    last = odd + 8 * far_odd + 4 * m[5]
    return m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, last


def _transform_even_input(d: Line) -> Line:
    """F(4, 2), at 0, 1, -1, 2 and infinity. Odd pixels meet one tap, and need no transform."""
    far, near = d[3] - d[1], d[3] - d[2]
    middle = near - 2 * d[1], near - 2 * (d[2] - d[1]), far
    return far - 2 * (d[2] - d[0]), *middle, d[4] - d[2] - 2 * far


def _transform_strided_output(m: Line) -> Line:
    even, odd = m[1] + m[2], m[1] - m[2]
    of_even = m[0] + even + m[3], odd + 2 * m[3], even + 4 * m[3], odd + 8 * m[3] + m[4]
    return [first + second for first, second in zip(of_even, m[5:], strict=True)]


# The last row leaves a factor of 4 to the output transform, so that int8 weights fit 16 bits.
_DENSE_TAPS = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]])
_STRIDED_TAPS = np.array([[3, 0, 0], [-3, 0, -3], [-1, 0, 1], [1, 0, 2], [0, 0, 6], [0, 6, 0]])
BY_STRIDE = {
    1: _Algorithm(
        transform_phases=[_transform_dense_input],
        transform_output=_transform_dense_output,
        from_taps=_DENSE_TAPS,
        denominator=24,
        span=6,
        min_side=7,
        large_block=30,
    ),
    2: _Algorithm(
        transform_phases=[_transform_even_input, list],
        transform_output=_transform_strided_output,
        from_taps=_STRIDED_TAPS,
        denominator=6,
        span=9,
        min_side=24,
        large_block=18,
    ),
}


def transform_weights(conv: ConvSpec, block: int) -> Tensor:
    """Return the weights as words, in the order [block][matrix][channel][filter].

    A word holds one float, or the 16-bit weights of two consecutive channels of an int8 layer.
    """
    algorithm, per_word = BY_STRIDE[conv.stride[0]], 2 if conv.int8 else 1
    padded = pad_filters(conv.weight.transpose(1, 2, 3, 0), block)
    by_block = torch.from_numpy(padded).flatten(0, 1).unflatten(2, (-1, block))
    both_axes = torch.from_numpy(np.kron(algorithm.from_taps, algorithm.from_taps))
    both_axes = (both_axes if conv.int8 else both_axes / algorithm.denominator**2).float()
    words = -(-by_block.shape[1] // per_word) * block
    matrices = allocate(by_block.shape[2] * MATRICES**2 * words, torch.float32, by_block.device)
    for taps, out in zip(by_block.unbind(2), matrices.view(-1, MATRICES**2, words), strict=True):
        if conv.int8:
            pairs = F.pad(taps.float(), [0, 0, 0, taps.shape[1] % 2]).unflatten(1, (-1, 2)).mT
            out.view(torch.int16).copy_(both_axes @ pairs.flatten(1))
        else:
            torch.mm(both_axes, taps.flatten(1), out=out)
    return matrices


def divide_exactly(total: Value) -> Value:
    """Divide an int8 layer's sums, which are known only modulo 2 ** 32, by the denominator."""
    return (total * pow(_ODD_FACTOR, -1, 2**32)).shift_right_signed(_SHIFT)


def is_exact(conv: ConvSpec) -> bool:
    """Whether an int8 layer's sums fit the bits that `divide_exactly` keeps, for every input."""
    weights = conv.weight.reshape(conv.count, -1)
    largest = max(abs(part.sum(1)).max() for part in (weights.clip(min=0), weights.clip(max=0)))
    return bool(MAX_ACTIVATION * largest < 2**31 >> _SHIFT)

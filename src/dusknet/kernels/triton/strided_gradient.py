"""The input gradient of a narrow 3x3 convolution with a stride of 2 and a padding of 1.

Such a layer is bound by memory, but cuDNN takes over twice as long as the memory does. This kernel
keeps all the weights on chip. From the gradients of a square of four outputs, it computes those of
a square of four inputs.
"""

import triton
import triton.language as tl
from torch import Tensor

from dusknet.kernels.backend import launch
from dusknet.kernels.triton.hardware import Occupancy
from dusknet.kernels.triton.rows import empty_channels_last, pad_side

MAX_CHANNELS, MAX_FILTERS = 32, 64
_PIXELS, _STAGES, _OCCUPANCY = 64, 1, Occupancy(4, 3)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _strided_gradient(
    dz: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    channels: int,
    filters: int,
    pixels: int,
    height: int,
    width: int,
    CHANNELS: tl.constexpr,
    FILTERS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """`pixels`, `height` and `width` describe `dz`. The sides of `dx` are twice as long."""
    channel, filter = tl.arange(0, CHANNELS)[None, :], tl.arange(0, FILTERS)
    has_weight = (filter < filters)[:, None] & (channel < channels)
    taps: tl.tuple = ()
    for tap in tl.static_range(9):
        at = weight + (filter[:, None] * 9 + tap) * channels + channel
        taps += (tl.load(at, has_weight, other=0),)

    for tile in range(tl.program_id(0), tl.cdiv(pixels, PIXELS), tl.num_programs(0)):
        pixel = tile * PIXELS + tl.arange(0, PIXELS)[:, None]
        line, column = pixel // width, pixel % width
        source = dz + pixel.to(tl.int64) * filters + filter[None, :]
        inside = (pixel < pixels) & (filter < filters)[None, :]
        has_right, has_below = column < width - 1, line % height < height - 1
        here = tl.load(source, inside, other=0)
        right = tl.load(source + filters, inside & has_right, other=0)
        below = tl.load(source + width * filters, inside & has_below, other=0)
        diagonal = tl.load(source + (width + 1) * filters, inside & has_right & has_below, other=0)

        # An input in an even row meets only the window's middle row, and likewise for columns.
        top_left = tl.dot(here, taps[4])
        top_right = tl.dot(here, taps[5], tl.dot(right, taps[3]))
        bottom_left = tl.dot(here, taps[7], tl.dot(below, taps[1]))
        bottom_right = tl.dot(here, taps[8], tl.dot(right, taps[6]))
        bottom_right = tl.dot(below, taps[2], tl.dot(diagonal, taps[0], bottom_right))
        top = dx + (4 * line * width + 2 * column).to(tl.int64) * channels + channel
        bottom, stored = top + 2 * width * channels, (pixel < pixels) & (channel < channels)
        tl.store(top, top_left, stored)
        tl.store(top + channels, top_right, stored)
        tl.store(bottom, bottom_left, stored)
        tl.store(bottom + channels, bottom_right, stored)


def compute_input_gradient(dz: Tensor, weight: Tensor) -> Tensor:
    """Both tensors are channels-last. The convolution's input must have even sides."""
    (images, filters, height, width), channels = dz.shape, weight.shape[1]
    dx = empty_channels_last((images, channels, 2 * height, 2 * width), dz.dtype, dz.device)
    pixels = dz.numel() // filters
    programs = min(triton.cdiv(pixels, _PIXELS), _OCCUPANCY.count_programs(dz.device))
    launch(
        _strided_gradient, (programs,),
        dz, weight, dx, channels, filters, pixels, height, width,
        pad_side(channels), pad_side(filters), _PIXELS, num_stages=_STAGES, **_OCCUPANCY.options,
    )  # fmt: skip
    return dx

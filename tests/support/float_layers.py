"""Float convolutions that reach each of the CPU's kernels, and each of their paths."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from support.recordings import error

from dusknet.kernels.backend import import_backend
from dusknet.kernels.buffers import allocate_buffer, count_words, include_halo
from dusknet.kernels.specs import ConvSpec
from dusknet.ops.fused import fused_convolve

CPU = torch.device("cpu")


class Shape(NamedTuple):
    filters: int | None  # A depthwise layer has None.
    size: int = 1
    stride: int = 1
    groups: int = 1
    dilation: int = 1
    padding: int | None = None


# Each case is the input's channels, height and width, and then a layer or a chain of them.
CASES = {
    "winograd": ((32, 8, 8), Shape(32, 3)),
    "winograd, ragged": ((45, 13, 10), Shape(70, 3)),
    "winograd, many blocks": ((33, 30, 41), Shape(32, 3)),
    "winograd, large weights": ((150, 23, 35), Shape(32, 3, padding=0)),
    "winograd, strided": ((35, 49, 54), Shape(32, 3, 2)),
    "direct": ((19, 21, 19), Shape(64, 3, 2)),
    "direct, ragged": ((7, 11, 13), Shape(45)),
    "direct, one pixel": ((50, 1, 1), Shape(90)),
    "direct, one vector": ((20, 9, 23), Shape(16, 5)),
    "two pixels per vector": ((3, 12, 24), Shape(8, 3, 2)),
    "four pixels per vector": ((8, 25, 16), Shape(4)),
    "dilated": ((5, 11, 16), Shape(8, 3, dilation=3)),
    "wide groups": ((10, 7, 9), Shape(64, 3, groups=2)),
    "groups across vectors": ((21, 7, 9), Shape(35, 3, 2, groups=7, dilation=2)),
    "a multiplier": ((20, 6, 5), Shape(40, 3, groups=20)),
    "depthwise": ((40, 9, 21), Shape(None, 3, 2)),
    "depthwise, large": ((24, 6, 11), Shape(None, 5)),
    "depthwise, deep": ((201, 4, 21), Shape(None, 3, 2)),
    "depthwise, dilated": ((17, 6, 11), Shape(None, 3, dilation=2)),
    "depthwise, four pixels per vector": ((4, 5, 44), Shape(None, 3)),
    "chain": ((7, 61, 131), Shape(90), Shape(None, 3, 2), Shape(13)),
    "chain, narrow": ((4, 9, 44), Shape(4), Shape(None, 3), Shape(4)),
    "chain, two windows": ((24, 45, 99), Shape(None, 5), Shape(45), Shape(None, 5, padding=5)),
    "chain, skipping rows": ((3, 150, 190), Shape(40, 3), Shape(8, stride=3, padding=1)),
    "chain to winograd": ((3, 99, 111), Shape(32, 3), Shape(32, 3, 2)),
}


def make_conv(rng, channels, shape):
    filters, size, stride, groups, dilation, padding = shape
    depthwise = filters is None
    filters, groups = (channels, channels) if depthwise else (filters, groups)
    weight = rng.standard_normal((filters, size, size, channels // groups), np.float32)
    weight /= np.sqrt(weight[0].size)
    padding = dilation * (size // 2) if padding is None else padding
    options = {"slope": 0.1, "depthwise": depthwise, "groups": groups, "dilation": dilation}
    return ConvSpec(
        weight, *rng.random((2, filters), np.float32), (stride,) * 2, padding, **options
    )


def check_convolution(case, variant):
    """Compare a kernel with the reference. The variant changes the epilogue or the buffers."""
    (channels, *sides), *shapes = CASES[case]
    rng, convs, output = np.random.default_rng(0), [], sides
    for shape in shapes:
        convs.append(make_conv(rng, convs[-1].count if convs else channels, shape))
        output = convs[-1].infer_output_size(*output)
    conv = replace(convs[-1], earlier=tuple(convs[:-1]), slope_after_add=0.25)
    if variant == "mish":
        conv = replace(conv, activation="mish")
    if variant == "head":
        conv = replace(conv, head_activation=rng.random((3, conv.count), np.float32))

    spare, halo = 3 * (variant in ("slices", "head")), convs[0].padding
    x = allocate_buffer((2, channels + 2 * spare, *sides), torch.float32, CPU, halo)
    x.copy_(torch.from_numpy(rng.standard_normal(x.shape)))
    whole = allocate_buffer((2, conv.count + 2 * spare, *output), torch.float32, CPU, 1)
    x, y = x.narrow(1, spare, channels), whole.narrow(1, spare, conv.count)
    residual = (
        y.copy_(torch.from_numpy(rng.normal(size=y.shape))) if variant == "residual" else None
    )
    words = 2, count_words(conv.count), *output
    bits = allocate_buffer(words, torch.int32, CPU).fill_(-1) if variant == "bits" else None
    want, want_bits = fused_convolve(x, conv, residual)
    launch = import_backend("cpu").conv(conv, x, residual, y, bits)
    launch.run()
    assert error(y, want) < 2e-5 and (bits is None or torch.equal(bits, want_bits))
    assert ("Winograd" in launch.kernel) == ("winograd" in case)
    assert ("in bands" in launch.kernel) == ("chain" in case)
    y.zero_()
    assert not include_halo(whole, 1).any(), "the kernel wrote outside its output"

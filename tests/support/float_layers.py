"""Float convolutions that reach each of the CPU's kernels, and each of their paths."""

from dataclasses import replace

import numpy as np
import torch
from support.recordings import error

from dusknet.kernels.buffers import allocate_buffer, include_halo
from dusknet.kernels.cpu.convolution import convolve
from dusknet.kernels.specs import ConvSpec
from dusknet.ops.fused import fused_convolve

# Each case is the channels, filters (0 for depthwise), size, stride, height and width.
CASES = {
    "winograd": (32, 32, 3, 1, 8, 8),
    "winograd, ragged": (45, 70, 3, 1, 13, 10),
    "winograd, many blocks": (33, 32, 3, 1, 30, 41),
    "direct": (19, 64, 3, 2, 21, 19),
    "direct, ragged": (7, 45, 1, 1, 11, 13),
    "direct, one pixel": (50, 90, 1, 1, 1, 1),
    "half a group": (20, 16, 5, 1, 9, 23),
    "two pixels per vector": (3, 8, 3, 2, 12, 24),
    "four pixels per vector": (8, 4, 1, 1, 25, 16),
    "depthwise": (40, 0, 3, 2, 9, 11),
    "depthwise, large": (24, 0, 5, 1, 6, 7),
    "depthwise, four pixels per vector": (8, 0, 3, 1, 5, 12),
}


def check_convolution(case, seed):
    """Compare a kernel with the reference.

    Seed 1 adds a residual, 2 adds mish, and 3 adds a head activation and uses concat slices.
    """
    channels, count, size, stride, *sides = CASES[case]
    rng, cpu, padding = np.random.default_rng(seed), torch.device("cpu"), size // 2
    shape = (count, size, size, channels) if count else (channels, size, size, 1)
    weight = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
    scale, bias, *head_activation = rng.random((5, shape[0]), np.float32)
    conv = ConvSpec(weight, scale, bias, (stride, stride), padding, 0.1, depthwise=not count)
    if seed == 2:
        conv = replace(conv, activation="mish")
    if seed == 3:
        conv = replace(conv, head_activation=np.array(head_activation))

    spare, output = 3 * (seed == 3), conv.infer_output_size(*sides)
    x = allocate_buffer((2, channels + 2 * spare, *sides), torch.float32, cpu, padding).normal_()
    whole = allocate_buffer((2, shape[0] + 2 * spare, *output), torch.float32, cpu, 1)
    x, y = x.narrow(1, spare, channels), whole.narrow(1, spare, shape[0])
    residual = y.normal_() if seed == 1 else None
    want, _ = fused_convolve(x, conv, residual)
    launch = convolve(conv, x, residual, y, None)
    launch.run()
    assert error(y, want) < 2e-5 and ("Winograd" in launch.kernel) == case.startswith("winograd")
    y.zero_()
    assert not include_halo(whole, 1).any(), "the kernel wrote outside its output"

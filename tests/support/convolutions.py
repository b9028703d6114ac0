"""Seeded random cases for the binary kernels, and their comparison with the references."""

from dataclasses import replace

import numpy as np
import torch

from dusknet.kernels.buffers import TensorSpec, allocate_buffer, count_words
from dusknet.kernels.specs import ConvSpec
from dusknet.ops import binary, fused

CHANNELS = 1, 31, 33, 96, 32, 64, 128, 512, 200


def random_case(seed):
    """Return a binary convolution with no epilogue, and packed bits for its input."""
    rng = np.random.default_rng(seed)
    channels, count = CHANNELS[seed % len(CHANNELS)], rng.choice([1, 7, 32, 45, 64, 136])
    size = int(rng.choice([1, 2, 3, 3, 3, 5]))
    conv = ConvSpec(
        rng.random((count, size, size, channels)) < 0.5,
        np.ones(count, np.float32),
        np.zeros(count, np.float32),
        stride=tuple(rng.choice([1, 1, 2, 3], 2).tolist()),
        padding=int(rng.choice([0, size // 2, size // 2, size])),
        pad_value=int(rng.choice([0, 0, -1])),
    )
    shape = rng.integers(1, 4), channels, *rng.integers(size, size + 9, 2)
    return conv, binary.pack_bits(torch.from_numpy(rng.normal(size=shape)))


def with_epilogue(conv, slope=0.125):
    """Add an epilogue that is exact in fp32, with ties at the threshold and some scales of 0."""
    rng = np.random.default_rng(0)
    scale = rng.integers(0, 5, conv.count).astype(np.float32) / 8
    bias = rng.integers(-6, 7, conv.count).astype(np.float32) / 4
    return replace(conv, scale=scale, bias=bias, slope=slope)


def to_buffer(values, device, halo=0, multiple=1):
    return allocate_buffer(values.shape, values.dtype, device, halo, multiple).copy_(values)


def run_conv(path, conv, x, floats=None, packed=False, residual=None):
    """Run the backend's convolution. Return its output in the dtype `floats`, and as bits."""
    kernels, device = path
    size = conv.infer_output_size(*x.shape[2:])
    multiple = kernels.buffer_spec(
        TensorSpec((1, conv.count, 1, 1), torch.float32)
    ).channel_multiple
    if conv.binary:
        x = to_buffer(x, device, conv.padding)
    else:
        x = kernels.allocate_input(x.shape, device, conv.padding).copy_(x)
    y = floats and allocate_buffer((len(x), conv.count, *size), floats, device, 0, multiple)
    words = len(x), count_words(conv.count), *size
    bits = allocate_buffer(words, torch.int32, device, 1) if packed else None
    added = None if residual is None else to_buffer(residual, device, 0, multiple)
    if added is not None and y is not None:  # A plan adds the residual in place too.
        y = added
    kernels.conv(conv, x, added, y, bits).run()
    if packed:
        assert bits._base.count_nonzero() == bits.count_nonzero(), "the halo was written"
    return tuple(None if each is None else each.cpu() for each in (y, bits))


def check_sums(path, seed):
    conv, x = random_case(seed)
    sums, _ = run_conv(path, conv, x, torch.float32)
    assert torch.equal(sums.double(), fused.fused_convolve(x, conv, None)[0])


def check_thresholds(path, seed):
    conv, x = random_case(seed)
    conv = with_epilogue(conv, slope=0 if seed % 7 == 3 else 0.125)
    _, bits = run_conv(path, conv, x, packed=True)
    assert torch.equal(bits, fused.fused_convolve(x, conv, None)[1])

"""Seeded random cases for the binary kernels, and their comparison with the references."""

from dataclasses import replace

import numpy as np
import torch

from dusknet.kernels.buffers import allocate_buffer, count_words
from dusknet.kernels.specs import ConvSpec
from dusknet.ops import binary, fused

CHANNELS = 1, 31, 33, 96, 32, 64, 128, 512, 200


def random_case(seed):
    """Filters that give the plain sums, and signs to convolve."""
    rng = np.random.default_rng(seed)
    channels, count = CHANNELS[seed % len(CHANNELS)], rng.choice([1, 7, 32, 45, 64, 136])
    size = int(rng.choice([1, 2, 3, 3, 3, 5]))
    filters = ConvSpec(
        rng.random((count, size, size, channels)) < 0.5,
        np.ones(count, np.float32),
        np.zeros(count, np.float32),
        stride=tuple(rng.choice([1, 1, 2, 3], 2).tolist()),
        padding=int(rng.choice([0, size // 2, size // 2, size])),
        pad_value=int(rng.choice([0, 0, -1])),
    )
    shape = rng.integers(1, 4), channels, *rng.integers(size, size + 9, 2)
    return filters, binary.pack_bits(torch.from_numpy(rng.normal(size=shape)))


def with_epilogue(filters, slope=0.125):
    """In numbers that fp32 holds exactly, with ties at the threshold and some gains of 0."""
    rng = np.random.default_rng(0)
    gain = rng.integers(0, 5, filters.count).astype(np.float32) / 8
    bias = rng.integers(-6, 7, filters.count).astype(np.float32) / 4
    return replace(filters, scale=gain, bias=bias, slope=slope)


def as_map(values, device, margin=0, multiple=1):
    return allocate_buffer(values.shape, values.dtype, device, margin, multiple).copy_(values)


def convolved(path, filters, x, floats=None, packed=False, residual=None):
    """The kernel's floats, of that type, and its signs."""
    kernels, device = path
    size, multiple = filters.output_size(*x.shape[2:]), kernels.channel_multiple(filters.count)
    if filters.binary:
        x = as_map(x, device, filters.padding)
    else:
        x = kernels.image_map(x.shape, device, filters.padding).copy_(x)
    y = floats and allocate_buffer((len(x), filters.count, *size), floats, device, 0, multiple)
    words = len(x), count_words(filters.count), *size
    bits = allocate_buffer(words, torch.int32, device, margin=1) if packed else None
    added = None if residual is None else as_map(residual, device, 0, multiple)
    if added is not None and y is not None:  # in place, as a plan does it
        y = added
    kernels.convolve(filters, x, added, y, bits).run()
    if packed:
        assert bits._base.count_nonzero() == bits.count_nonzero(), "the margin was written"
    return tuple(None if each is None else each.cpu() for each in (y, bits))


def check_sums(path, seed):
    filters, x = random_case(seed)
    sums, _ = convolved(path, filters, x, torch.float32)
    assert torch.equal(sums.double(), fused.fused_convolve(x, filters, None)[0])


def check_thresholds(path, seed):
    filters, x = random_case(seed)
    filters = with_epilogue(filters, slope=0 if seed % 7 == 3 else 0.125)
    _, bits = convolved(path, filters, x, packed=True)
    assert torch.equal(bits, fused.fused_convolve(x, filters, None)[1])

"""int8 convolutions that reach each of the kernels, and their exact integer references."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from support.float_layers import CPU, Shape

from dusknet.kernels.backend import import_backend
from dusknet.kernels.buffers import TensorSpec, allocate, count_words, round_up
from dusknet.kernels.specs import ConvSpec, Quantization
from dusknet.ops.fused import fused_convolve
from dusknet.ops.int8 import quantize_weights

# Each case is the input's channels, height and width, and then the layer.
CASES = {
    "winograd": ((32, 8, 8), Shape(32, 3)),
    "winograd, ragged": ((45, 13, 10), Shape(70, 3)),
    "winograd, many blocks": ((150, 23, 35), Shape(32, 3, padding=0)),
    "direct": ((19, 21, 19), Shape(64, 3, 2)),
    "direct, an image": ((3, 12, 25), Shape(32, 3, 2)),
    "direct, ragged": ((7, 11, 13), Shape(61)),
    "direct, long rows": ((130, 3, 37), Shape(40)),
    "direct, one pixel": ((50, 1, 1), Shape(30)),
    "direct, dilated": ((5, 11, 16), Shape(7, 3, dilation=3)),
    "depthwise": ((40, 9, 21), Shape(None, 3, 2)),
    "depthwise, deep": ((801, 4, 11), Shape(None, 3, 2)),
    "depthwise, large": ((21, 6, 11), Shape(None, 5)),
}


ON_CPU = import_backend("cpu"), CPU


def allocate_like_a_plan(shape, quantization, halo=0, path=ON_CPU):
    """Return a buffer of bytes, or of floats if there is no quantization, and all of its memory."""
    (backend, device), zero_point = path, quantization.zero_point if quantization else 0
    dtype = torch.uint8 if quantization else torch.float32
    spec = backend.buffer_spec(TensorSpec(shape, dtype, halo, zero_point=zero_point))
    memory = allocate(spec.numel, spec.dtype, device)
    return spec.view(memory.fill_(zero_point)), memory


def to_int8(weight):
    integers, _ = quantize_weights(torch.from_numpy(weight).float().permute(0, 3, 1, 2))
    return integers.permute(0, 2, 3, 1).contiguous().numpy()


def make_layer(case, zero_point, path=ON_CPU):
    """Return a convolution with no epilogue, and random bytes for it."""
    (channels, *sides), (filters, size, stride, _, dilation, padding) = CASES[case]
    rng, count = np.random.default_rng(0), filters or channels
    conv = ConvSpec(
        to_int8(rng.uniform(-1, 1, (count, size, size, channels if filters else 1))),
        np.ones(count, np.float32),
        np.zeros(count, np.float32),
        (stride, stride),
        dilation * (size // 2) if padding is None else padding,
        depthwise=not filters,
        dilation=dilation,
        input_quantization=Quantization(1, zero_point),
    )
    x, _ = allocate_like_a_plan((2, channels, *sides), conv.input_quantization, conv.padding, path)
    return conv, x.copy_(torch.from_numpy(rng.integers(256, size=x.shape)))


def run_layer(conv, x, y, residual=None, bits=None, path=ON_CPU):
    launch = path[0].conv(conv, x, residual, y, bits)
    launch.run()
    return launch.kernel


def check_sums(conv, x, path=ON_CPU):
    """Compare the sums with those of PyTorch's 64-bit integers. Return the kernel's name."""
    levels = x.cpu().long() - conv.input_quantization.zero_point
    weight = torch.from_numpy(conv.weight).long().permute(0, 3, 1, 2)
    groups = conv.count if conv.depthwise else 1
    want = F.conv2d(levels, weight, None, conv.stride, conv.padding, conv.dilation, groups)
    y, _ = allocate_like_a_plan(want.shape, None, path=path)
    kernel = run_layer(conv, x, y, path=path)
    assert torch.equal(y.cpu(), want.float())
    return kernel


def check_epilogue(case, reads_bytes, writes_bytes, writes_bits=False, path=ON_CPU):
    """Add a residual of bytes or floats. Every factor is a power of 2, so that fp32 is exact."""
    (conv, x), rng = make_layer(case, 100, path), np.random.default_rng(1)
    conv = replace(
        conv,
        scale=2 ** rng.integers(-11, -8, conv.count).astype(np.float32),
        bias=rng.integers(-9, 9, conv.count).astype(np.float32),
        slope=0.25,
        slope_after_add=0.5,
        residual_quantization=Quantization(0.25, 200) if reads_bytes else None,
        output_quantization=Quantization(0.5, 30) if writes_bytes else None,
    )
    sides = conv.infer_output_size(*x.shape[2:])
    margin = path[0].byte_alignment
    shape = 2, conv.count + 3 * margin, *sides
    whole, memory = allocate_like_a_plan(shape, conv.output_quantization, 1, path)
    y, untouched = whole.narrow(1, margin, conv.count), memory.clone()
    separate, _ = allocate_like_a_plan(y.shape, conv.residual_quantization, path=path)
    residual = y if reads_bytes == writes_bytes else separate
    residual.copy_(torch.from_numpy(rng.integers(256, size=y.shape)))
    bits = (
        torch.zeros(2, *sides, count_words(conv.count), device=x.device).int().permute(0, 3, 1, 2)
    )
    want, want_bits = (each.to(x.device) for each in fused_convolve(x.cpu(), conv, residual.cpu()))
    run_layer(conv, x, y, residual, bits if writes_bits else None, path)
    assert torch.equal(y, want.to(y.dtype)) and (not writes_bits or torch.equal(bits, want_bits))
    whole.narrow(1, margin, round_up(conv.count, path[0].channel_alignment)).fill_(untouched[0])
    assert torch.equal(memory, untouched), "the kernel wrote outside its output"

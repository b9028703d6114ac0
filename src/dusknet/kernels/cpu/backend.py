"""The backend for CPUs, whose kernels Numba compiles."""

import math
from functools import reduce
from operator import add

import torch
from torch import Tensor

from dusknet.kernels.backend import Backend, ConvKind, MaybeTensor
from dusknet.kernels.buffers import WORD, Launch, TensorSpec, allocate
from dusknet.kernels.cpu import (
    bits,
    chain,
    chain_cost,
    convolution,
    int8,
    quantize,
    render,
    resample,
    resize,
    suppress,
)
from dusknet.kernels.cpu.layer import choose_byte_multiple, choose_channel_multiple
from dusknet.kernels.cpu.vectors import FEATURES
from dusknet.kernels.specs import ConvSpec

# PyTorch is faster when a layer has few filters (under 16) and each is large (over 72 weights).
_MIN_FILTERS, _SMALL_WINDOW = 16, 72


class CpuBackend(Backend):
    image_dtype = torch.float32
    channel_alignment = 1
    byte_alignment = 4  # Pools and copies move bytes as whole 32-bit words.
    # The float kernels are used only with AVX2. Other CPUs have not been timed against PyTorch.
    fuses_floats = "+avx2" in FEATURES
    activates_after_add = True
    has_int8 = int8.IS_SUPPORTED
    quantizes_image = True

    should_chain = staticmethod(chain_cost.is_faster)
    resample = staticmethod(resample.resample)
    quantize = staticmethod(quantize.quantize)
    pack_bits = staticmethod(bits.pack_bits)
    pool_bits = staticmethod(bits.pool_bits)
    suppress = staticmethod(suppress.suppress)
    resize = staticmethod(resize.resize)
    render = staticmethod(render.render)

    def unsupported(self, conv: ConvSpec, kind: ConvKind) -> str | None:
        if kind == "binary":
            return super().unsupported(conv, kind)
        is_slow = conv.count < _MIN_FILTERS and conv.weight[0].size > _SMALL_WINDOW
        return "too few filters to fill a SIMD vector" if is_slow and kind == "float" else None

    def conv(
        self, conv: ConvSpec, x: Tensor, residual: MaybeTensor, y: MaybeTensor, bits: MaybeTensor, /
    ) -> Launch:
        if conv.earlier and y is not None:
            return chain.convolve(conv, x, residual, y)
        return convolution.convolve(conv, x, residual, y, bits)

    def buffer_spec(self, wanted: TensorSpec) -> TensorSpec:
        halo = wanted.halo if self.fuses_floats else 0
        choose = choose_byte_multiple if wanted.dtype == torch.uint8 else choose_channel_multiple
        return wanted._replace(halo=halo, channel_multiple=choose(wanted.shape[1], halo))

    def allocate_input(self, shape: tuple[int, ...], device: torch.device, halo: int) -> Tensor:
        """Allocate the input channels-first, so that one vector loads neighbouring pixels."""
        images, channels, height, width = shape
        padded_shape = images, channels, height + 2 * halo, width + 2 * halo
        count = math.prod(padded_shape)  # A margin follows, as SIMD loads pass the end.
        padded = allocate(count + WORD, self.image_dtype, device)[:count].view(padded_shape)
        return padded[..., halo : halo + height, halo : halo + width]

    def merge(self, launches: list[Launch]) -> Launch:
        constants = [constant for launch in launches for constant in launch.constants]
        return Launch("Numba", reduce(add, [launch.call for launch in launches]), constants)


BACKEND = CpuBackend()

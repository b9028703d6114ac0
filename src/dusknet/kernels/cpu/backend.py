"""The backend for CPUs, whose kernels Numba compiles."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from dusknet.kernels.backend import Backend
from dusknet.kernels.buffers import Launch, TensorSpec
from dusknet.kernels.cpu import bits, convolution, render, resample, resize, suppress
from dusknet.kernels.cpu.vectors import FEATURES, HALF
from dusknet.kernels.specs import ConvSpec

# PyTorch is faster when a layer has few filters (under 16) and each is large (over 72 weights).
_MIN_FILTERS, _SMALL_WINDOW = 16, 72


class CpuBackend(Backend):
    image_dtype = torch.float32
    channel_alignment = 1
    # The float kernels are used only with AVX2. Other CPUs have not been timed against PyTorch.
    fuses_floats = "+avx2" in FEATURES

    conv = staticmethod(convolution.convolve)
    resample = staticmethod(resample.resample)
    pack_bits = staticmethod(bits.pack_bits)
    pool_bits = staticmethod(bits.pool_bits)
    suppress = staticmethod(suppress.suppress)
    resize = staticmethod(resize.resize)
    render = staticmethod(render.render)

    def unsupported(self, conv: ConvSpec, binary: bool = False) -> str | None:
        reason = super().unsupported(conv, binary)
        if reason or binary or conv.count >= _MIN_FILTERS or conv.weight[0].size <= _SMALL_WINDOW:
            return reason
        return "too few filters to fill a SIMD vector"

    def buffer_spec(self, wanted: TensorSpec) -> TensorSpec:
        """Pad the channel count to a multiple of 16 (a cache line), or of 4 if it is at most 16."""
        halo = wanted.halo if self.fuses_floats else 0
        return wanted._replace(halo=halo, channel_multiple=HALF if wanted.shape[1] > HALF else 4)

    def allocate_input(self, shape: tuple[int, ...], device: torch.device, halo: int) -> Tensor:
        """Allocate the input channels-first, so that one vector loads neighbouring pixels."""
        images, channels, height, width = shape
        padded_shape = images, channels, height + 2 * halo, width + 2 * halo
        padded = torch.zeros(padded_shape, dtype=self.image_dtype, device=device)
        return padded[..., halo : halo + height, halo : halo + width]

    def merge(self, launches: list[Launch]) -> Launch:
        constants = [constant for launch in launches for constant in launch.constants]
        return Launch("Numba", reduce(add, [launch.call for launch in launches]), constants)


BACKEND = CpuBackend()

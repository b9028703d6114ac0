"""The backend for NVIDIA GPUs, whose kernels NVRTC compiles."""

import torch
from torch import Tensor

from dusknet.kernels.backend import Backend, DetectionKernels
from dusknet.kernels.buffers import TensorSpec, allocate_buffer
from dusknet.kernels.cuda import (
    bits,
    conv_stem,
    convolution,
    outputs,
    postprocess,
    preprocess,
    resample,
)
from dusknet.kernels.cuda.conv_direct import IMAGE_CHANNELS
from dusknet.kernels.cuda.structs import VEC8


class CudaBackend(Backend):
    image_dtype = torch.float16
    channel_alignment = VEC8
    byte_alignment = 2 * VEC8  # TMA and cp.async read 16 aligned bytes at a time.
    activates_after_add = True
    has_int8 = True
    merges_layers = True
    detection = DetectionKernels(
        preprocess.ImageWriter, postprocess.decode_head, postprocess.BoxSelector
    )

    conv = staticmethod(convolution.convolve)
    can_pool = staticmethod(conv_stem.can_pool)
    make_output_copier = staticmethod(outputs.make_output_copier)
    quantize = staticmethod(resample.quantize)
    resample = staticmethod(resample.resample)
    pack_bits = staticmethod(bits.pack_bits)
    pool_bits = staticmethod(bits.pool_bits)

    def buffer_spec(self, wanted: TensorSpec) -> TensorSpec:
        """Pad each pixel to whole vectors. Drop a border of zeros, which no kernel needs."""
        multiple = self.byte_alignment if wanted.dtype == torch.uint8 else VEC8
        return wanted._replace(
            halo=wanted.halo if wanted.zero_point else 0, channel_multiple=multiple
        )

    def allocate_input(self, shape: tuple[int, ...], device: torch.device, halo: int) -> Tensor:
        return allocate_buffer(shape, self.image_dtype, device, halo, IMAGE_CHANNELS)


BACKEND = CudaBackend()

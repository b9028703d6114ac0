"""The GPU's inference kernels."""

import torch
from torch import Tensor

from dusknet.kernels.backend import Backend, DetectionKernels, FloatKernels
from dusknet.kernels.buffers import allocate_buffer
from dusknet.kernels.cuda import bits, convolution, decode, nms, preprocess, resample
from dusknet.kernels.cuda.conv_direct import HALVES_TO_A_LOAD
from dusknet.kernels.cuda.structs import VEC8


def _image_map(shape: tuple[int, ...], device: torch.device, margin: int) -> Tensor:
    return allocate_buffer(shape, torch.float16, device, margin, HALVES_TO_A_LOAD)


BACKEND = Backend(
    convolution.convolve,
    bits.pack_bits,
    bits.pool_bits,
    image_type=torch.float16,
    image_map=_image_map,
    channel_multiple=lambda _: VEC8,
    floats=FloatKernels(resample.resample, granule=VEC8, need_margins=False, fewest_filters=1),
    detection=DetectionKernels(preprocess.ImageWriter, decode.decode_yolo, nms.BoxSelector),
)

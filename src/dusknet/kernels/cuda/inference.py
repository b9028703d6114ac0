"""The GPU's inference kernels."""

import torch
from torch import Tensor

from dusknet.kernels.cuda import boxes, convolution, decode, images, resample, signs
from dusknet.kernels.cuda.arguments import VEC8
from dusknet.kernels.cuda.direct import HALVES_TO_A_LOAD
from dusknet.kernels.inference import FloatKernels, InferenceKernels
from dusknet.kernels.maps import allocate_buffer


def _image_map(shape: tuple[int, ...], device: torch.device, margin: int) -> Tensor:
    return allocate_buffer(shape, torch.float16, device, margin, HALVES_TO_A_LOAD)


KERNELS = InferenceKernels(
    convolution.convolve,
    signs.pack_bits,
    signs.pool_bits,
    image_type=torch.float16,
    image_map=_image_map,
    channel_multiple=lambda _: VEC8,
    floats=FloatKernels(resample.resample, granule=VEC8, need_margins=False, fewest_filters=1),
    image_writer=images.ImageWriter,
    decode_yolo=decode.decode_yolo,
    box_selector=boxes.BoxSelector,
)

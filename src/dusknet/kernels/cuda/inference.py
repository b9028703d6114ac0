"""The GPU's inference kernels."""

import torch
from torch import Tensor

from dusknet.kernels.cuda import boxes, convolution, decode, images, resample, signs
from dusknet.kernels.cuda.arguments import OCTET
from dusknet.kernels.cuda.direct import HALVES_TO_A_LOAD
from dusknet.kernels.inference import FloatKernels, InferenceKernels
from dusknet.kernels.maps import new_map


def _image_map(shape: tuple[int, ...], device: torch.device, margin: int) -> Tensor:
    return new_map(shape, torch.float16, device, margin, HALVES_TO_A_LOAD)


KERNELS = InferenceKernels(
    convolution.convolve,
    signs.pack_signs,
    signs.pool_signs,
    image_type=torch.float16,
    image_map=_image_map,
    channel_multiple=lambda _: OCTET,
    floats=FloatKernels(resample.resample, granule=OCTET, need_margins=False, fewest_filters=1),
    image_writer=images.ImageWriter,
    decode_yolo=decode.decode_yolo,
    box_selector=boxes.BoxSelector,
)

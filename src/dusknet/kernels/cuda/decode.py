"""The launcher of the box decoding kernel in postprocess.cu."""

from ctypes import Structure, c_float, c_int, c_uint, c_void_p

from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.nms import _DEFINITIONS
from dusknet.kernels.cuda.structs import Buffer, Divisor, Pixels, make_grid


class _DecodeArgs(Structure):
    _fields_ = (
        *(("head", Buffer), ("anchors", c_void_p), ("boxes", c_void_p), ("scores", c_void_p)),
        *(("cells", Pixels), ("classes", Divisor), ("per_cell", Divisor), ("per_image", c_uint)),
        *(("rows", c_float), ("columns", c_float), ("new_coords", c_int)),
    )


def decode_yolo(
    head: Tensor, anchors: Tensor, new_coords: bool, boxes: Tensor, scores: Tensor
) -> None:
    """Decode a head's fp32 output into its slices of the contiguous fp32 `boxes` and `scores`."""
    classes = scores.shape[2]
    args = _DecodeArgs(
        *(Buffer.from_tensor(head), anchors.data_ptr(), boxes.data_ptr(), scores.data_ptr()),
        *(Pixels(head), Divisor(classes), Divisor(len(anchors))),
        *(scores.stride(0) // classes, *head.shape[2:], new_coords),
    )
    grid = make_grid(scores.numel())
    driver.bind("postprocess.cu:decode", _DEFINITIONS, head.device, *grid, args)()

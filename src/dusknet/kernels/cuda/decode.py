"""The launcher of decode.cu."""

from ctypes import Structure, c_float, c_int, c_uint, c_void_p

from torch import Tensor

from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import Divisor, Map, Pixels, flat_grid


class _Decoding(Structure):
    _fields_ = (
        ("outputs", Map),
        *((name, c_void_p) for name in ("anchors", "boxes", "scores")),
        *(("cells", Pixels), ("kinds", Divisor), ("per_cell", Divisor), ("per_image", c_uint)),
        *(("rows", c_float), ("columns", c_float), ("squared", c_int)),
    )


def decode_yolo(
    output: Tensor, anchors: Tensor, squared: bool, boxes: Tensor, scores: Tensor
) -> None:
    """All in fp32. `boxes` and `scores` are this head's slices of contiguous tensors."""
    kinds = scores.shape[2]
    job = _Decoding(
        Map.of(output),
        *(each.data_ptr() for each in (anchors, boxes, scores)),
        *(Pixels.of(output), Divisor.of(kinds), Divisor.of(len(anchors))),
        *(scores.stride(0) // kinds, *output.shape[2:], squared),
    )
    driver.bind("decode.cu:decode", {}, output.device, *flat_grid(scores.numel()), job)()

"""The launchers of postprocess.cu: box decoding, thresholding and NMS."""

import math
from collections.abc import Callable
from ctypes import Structure, c_float, c_int, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.formats.boxes import BoxArrays
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import Buffer, Divisor, Pixels, make_grid
from dusknet.kernels.heads import HeadOutput

_CAPACITY = 1024  # NMS runs one thread per candidate, and a block has at most 1024 threads.
_DEFINITIONS = {"CAPACITY": _CAPACITY}
# _ROW and _LIST mirror the structs Candidate and CandidateList in postprocess.cu.
_ROW = [("box", "f4", 4), ("score", "f4"), ("class", "u4"), ("index", "u4"), ("pad", "u4")]
_LIST = np.dtype([("passed", "u4"), ("kept", "u4"), ("pad", "u4", 2), ("rows", _ROW, _CAPACITY)])


class _Entries(Structure):
    _fields_ = (("first_anchor", Buffer), ("anchor_stride", c_uint))

    def __init__(self, x: Tensor | None) -> None:
        if x is not None:
            super().__init__(Buffer.from_tensor(x[:, 0]), x.stride(1))


class _DecodeArgs(Structure):
    _fields_ = (
        *(("box_entries", _Entries), ("objectness", _Entries)),
        *(("probabilities", _Entries), ("deviations", _Entries)),
        *(("anchors", c_void_p), ("boxes", c_void_p), ("scores", c_void_p)),
        *(("cells", Pixels), ("classes", Divisor), ("per_cell", Divisor), ("per_image", c_uint)),
        *(("rows", c_float), ("columns", c_float), ("size_formula", c_int)),
    )


def decode_head(head: HeadOutput, anchors: Tensor | None, boxes: Tensor, scores: Tensor) -> None:
    """Decode an fp32 `head` into `boxes` and `scores`, both slices of contiguous fp32 tensors."""
    _, per_cell, classes, rows, columns = head.classes.shape
    args = _DecodeArgs(
        *map(_Entries, (head.boxes, head.objectness, head.classes, head.deviations)),
        *(None if x is None else x.data_ptr() for x in (anchors, boxes, scores)),
        *(Pixels(head.boxes[:, 0]), Divisor(classes), Divisor(per_cell)),
        *(scores.stride(0) // classes, rows, columns, head.size_formula),
    )
    grid = make_grid(scores.numel())
    driver.bind("postprocess.cu:decode", _DEFINITIONS, boxes.device, *grid, args)()


class _NmsArgs(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("boxes", "scores", "lists")),
        *(("score_count", c_uint), ("classes", Divisor), ("per_image", Divisor)),
        *((name, c_float) for name in ("thresh", "max_iou", "beta")),
        ("agnostic", c_int),
    )


class BoxSelector:
    """Thresholding and NMS on the device, for scores of one shape (images, boxes, classes)."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        images, per_image, classes = shape
        self._lists = torch.empty(images, _LIST.itemsize, dtype=torch.uint8, device=device)
        self._on_host = torch.empty_like(self._lists, device="cpu", pin_memory=device.type != "cpu")
        lists = self._on_host.numpy().view(_LIST)[:, 0]
        self._passed, self._kept, self._rows = lists["passed"], lists["kept"], lists["rows"]
        args = self._args = _NmsArgs(lists=self._lists.data_ptr(), score_count=math.prod(shape))
        args.classes, args.per_image = Divisor(classes), Divisor(per_image)
        grid, nms_grid = make_grid(math.prod(shape)), (images, _CAPACITY)
        self._filter = driver.bind("postprocess.cu:threshold", _DEFINITIONS, device, *grid, args)
        self._nms = driver.bind("postprocess.cu:suppress", _DEFINITIONS, device, *nms_grid, args)

    def __call__(
        self,
        boxes: Tensor,
        scores: Tensor,
        thresh: float,
        max_iou: float,
        beta: float | None,
        agnostic: bool = False,
    ) -> Callable[[], list[BoxArrays] | None]:
        boxes, scores, args = boxes.contiguous(), scores.contiguous(), self._args
        args.boxes, args.scores, args.thresh = boxes.data_ptr(), scores.data_ptr(), thresh
        args.max_iou, args.agnostic = max_iou or math.inf, agnostic
        args.beta = math.nan if beta is None else beta
        self._lists.zero_()
        self._filter()
        self._nms()
        return self._collect

    def _collect(self) -> list[BoxArrays] | None:
        self._on_host.copy_(self._lists)
        if max(self._passed.tolist()) > _CAPACITY:
            return None
        kept = (self._rows[image, :count] for image, count in enumerate(self._kept.tolist()))
        return [
            (x["box"].copy(), x["score"].copy(), x["class"].astype("i8"), x["index"].astype("i8"))
            for x in kept
        ]

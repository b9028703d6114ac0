"""The launcher of nms.cu."""

import math
from collections.abc import Callable
from ctypes import Structure, c_float, c_uint, c_void_p

import numpy as np
import torch
from torch import Tensor

from dusknet.formats.boxes import BoxArrays
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.structs import Divisor, flat_grid

_CAPACITY = 1024  # the threads in a block
_ROW = [("box", "f4", 4), ("score", "f4"), ("kind", "u4"), ("number", "u4"), ("spare", "u4")]
_LIST = np.dtype([("passed", "u4"), ("kept", "u4"), ("spare", "u4", 2), ("rows", _ROW, _CAPACITY)])


class _Selection(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("boxes", "scores", "lists")),
        *(("count", c_uint), ("kinds", Divisor), ("per_image", Divisor)),
        *((name, c_float) for name in ("thresh", "most_overlap", "beta")),
    )


class BoxSelector:
    """For scores of one shape."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        images, per_image, kinds = shape
        self._lists = torch.empty(images, _LIST.itemsize, dtype=torch.uint8, device=device)
        self._on_host = torch.empty_like(self._lists, device="cpu", pin_memory=device.type != "cpu")
        found = self._on_host.numpy().view(_LIST)[:, 0]
        self._passed, self._kept, self._rows = found["passed"], found["kept"], found["rows"]
        job = self._job = _Selection(lists=self._lists.data_ptr(), count=math.prod(shape))
        job.kinds, job.per_image = Divisor.of(kinds), Divisor.of(per_image)
        definitions, grid = {"CAPACITY": _CAPACITY}, flat_grid(math.prod(shape))
        self._threshold = driver.bind("nms.cu:threshold", definitions, device, *grid, job)
        self._suppress = driver.bind("nms.cu:suppress", definitions, device, images, _CAPACITY, job)

    def __call__(
        self, boxes: Tensor, scores: Tensor, thresh: float, overlap: float, beta: float | None
    ) -> Callable[[], list[BoxArrays] | None]:
        boxes, scores, job = boxes.contiguous(), scores.contiguous(), self._job
        job.boxes, job.scores, job.thresh = boxes.data_ptr(), scores.data_ptr(), thresh
        job.most_overlap, job.beta = overlap or math.inf, math.nan if beta is None else beta
        self._lists.zero_()
        self._threshold()
        self._suppress()
        return self._collect

    def _collect(self) -> list[BoxArrays] | None:
        self._on_host.copy_(self._lists)
        if max(self._passed.tolist()) > _CAPACITY:
            return None
        kept = (self._rows[image, :count] for image, count in enumerate(self._kept.tolist()))
        return [
            (x["box"].copy(), x["score"].copy(), x["kind"].astype("i8"), x["number"].astype("i8"))
            for x in kept
        ]

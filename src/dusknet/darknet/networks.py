"""Darknet's networks, which remember their latest output."""

import os
from collections.abc import Sequence
from threading import local
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.darknet.boxes import (
    BOX,
    Box,
    Record,
    class_colors,
    decode_detection,
    do_nms_obj,
    do_nms_sort,
    remove_negatives,
)
from dusknet.darknet.images import IMAGE, load_image, planes
from dusknet.data.resize import Resize, unletterbox_boxes
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.text import read_lines
from dusknet.graph.compile import Target
from dusknet.inference.detector import get_head_options
from dusknet.inference.engine import Engine
from dusknet.model import loading
from dusknet.model.layers.base import INPUT

AnyPath = StrPath | bytes


class Meta(NamedTuple):
    classes: int
    names: list[bytes]


class BatchEntry(NamedTuple):
    num: int
    dets: list[Record]


class Net:
    device: str | None = None
    """Of those that are loaded from now on."""

    def __init__(self, cfg: AnyPath, weights: AnyPath | None) -> None:
        net = loading.load_network(os.fsdecode(cfg), os.fsdecode(weights) if weights else None)
        self.engine = Engine(net, Target.chosen(self.device)).for_still_images()
        self.size = net.settings.width, net.settings.height
        self._this_thread = local()
        self._latest_outputs: list[Tensor] = []

    def run(self, x: Tensor) -> NDArray[np.float32]:
        outputs = self._this_thread.outputs = self._latest_outputs = self.engine(x)
        return outputs[-1].flatten().numpy(force=True)

    def records(
        self, size: tuple[int, int], thresh: float, relative: bool, letter_box: bool
    ) -> list[list[Record]]:
        """For each image of this thread's latest run, or of any thread's if it has made none."""
        get_head_options(self.engine.net)
        outputs = getattr(self._this_thread, "outputs", self._latest_outputs)
        if not outputs:
            raise DusknetError("there are no boxes before the first predict_image")
        boxes, objectness, probabilities = self.engine.net.predictions(outputs)
        boxes = unletterbox_boxes(boxes, [Resize.of(size, self.size, letter_box)] * len(boxes))
        boxes = boxes if relative else boxes * boxes.new_tensor(2 * size)
        scores = objectness[..., None] * probabilities
        rows = torch.cat([boxes, objectness[..., None], scores * (scores > thresh)], -1)
        return [
            [
                Record(BOX(*row[:4].tolist()), float(row[4]), row[5:])
                for row in kept.numpy(force=True)
            ]
            for kept in (image[image[:, 4] > thresh] for image in rows)
        ]


def set_gpu(n: int) -> None:
    Net.device = f"cuda:{n}" if n >= 0 and torch.cuda.is_available() else "cpu"


def init_cpu() -> None:
    """Nothing needs setting up."""


def load_net(cfg: AnyPath, weights: AnyPath | None, clear: int = 0) -> Net:
    return Net(cfg, weights)


def load_net_custom(cfg: AnyPath, weights: AnyPath | None, clear: int = 0, batch: int = 1) -> Net:
    """Any batch runs, whatever `batch` says."""
    return Net(cfg, weights)


def load_meta(data: AnyPath) -> Meta:
    project = DataFile(os.fsdecode(data))
    names = [line.text.encode() for line in read_lines(project.file("names", "labels"))]
    if (classes := project.options.classes or len(names)) > len(names):
        raise project.section.error(f"the names file has only {len(names)} names", "classes")
    return Meta(classes, names[:classes])


def load_network(
    config_file: AnyPath, data_file: AnyPath, weights: AnyPath, batch_size: int = 1
) -> tuple[Net, list[str], dict[str, tuple[int, ...]]]:
    names = [name.decode() for name in load_meta(data_file).names]
    return Net(config_file, weights), names, class_colors(names)


def network_width(net: Net) -> int:
    return net.size[0]


def network_height(net: Net) -> int:
    return net.size[1]


def predict_image(net: Net, image: IMAGE) -> NDArray[np.float32]:
    return net.run(Resize(net.size, net.size).apply(planes(image)))


def predict_image_letterbox(net: Net, image: IMAGE) -> NDArray[np.float32]:
    return net.run(Resize.of((image.w, image.h), net.size, letter_box=True).apply(planes(image)))


def get_network_boxes(
    net: Net,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: object,
    relative: int,
    num: Any,
    letter: int = 0,
) -> list[Record]:
    """`num` points to an integer, which is set to their count."""
    net.engine.net.check_tree_options(hier, map)
    records = net.records((w, h), thresh, bool(relative), bool(letter))[0]
    if num is not None:
        num[0] = len(records)
    return records


def network_predict_batch(
    net: Net,
    image: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: object,
    relative: int,
    letter: int,
) -> list[BatchEntry]:
    """`image` points to so many images of the network's size, whatever size it claims."""
    net.engine.net.check_tree_options(hier, map)
    net.run(planes(image, (batch_size, *net.engine.net.shapes[INPUT])))
    by_image = net.records((w, h), thresh, bool(relative), bool(letter))
    return [BatchEntry(len(records), records) for records in by_image]


def detect_image(
    network: Net,
    class_names: Sequence[str],
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple[str, str, Box]]:
    """In ascending order of the confidence, which is a string."""
    network.engine.net.check_tree_options(hier_thresh)
    predict_image(network, image)
    (records,) = network.records((image.w, image.h), thresh, relative=False, letter_box=False)
    if nms:
        do_nms_sort(records, len(records), len(class_names), nms)
    found = decode_detection(remove_negatives(records, class_names, len(records)))
    return sorted(found, key=lambda each: each[1])


def detect(
    net: Net,
    meta: Meta,
    image: AnyPath,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple[bytes, float, Box]]:
    """pjreddie's: letterboxed, suppressed across classes, and best first."""
    net.engine.net.check_tree_options(hier_thresh)
    predict_image_letterbox(net, loaded := load_image(image))
    (records,) = net.records((loaded.w, loaded.h), thresh, relative=False, letter_box=True)
    if nms:
        do_nms_obj(records, len(records), meta.classes, nms)
    return sorted(remove_negatives(records, meta.names, len(records)), key=lambda each: -each[1])


def classify(net: Net, meta: Meta, im: IMAGE) -> list[tuple[bytes, float]]:
    pairs = zip(meta.names, predict_image_letterbox(net, im).tolist(), strict=False)
    return sorted(pairs, key=lambda each: -each[1])

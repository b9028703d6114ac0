"""The functions of darknet.py that load and run networks."""

import os
from collections.abc import Sequence
from threading import local
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dusknet.api.model import load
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
from dusknet.darknet.images import IMAGE, load_image, view_as_tensor
from dusknet.data.resize import Resize, unletterbox_boxes
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.reading import read_lines
from dusknet.inference.detector import get_head_options
from dusknet.model.layers.base import INPUT

AnyPath = StrPath | bytes


class Meta(NamedTuple):
    classes: int
    names: list[bytes]


class BatchEntry(NamedTuple):
    num: int
    dets: list[Record]


class Net:
    """A loaded network. Like Darknet's, it remembers its latest outputs for `get_network_boxes`."""

    device: str | None = None
    """The device that networks are loaded onto. `set_gpu` changes it for later loads."""

    def __init__(self, cfg: AnyPath, weights: AnyPath | None) -> None:
        weights_path = os.fsdecode(weights) if weights else None
        model = load(os.fsdecode(cfg), weights_path, device=self.device)
        self.engine = model.engine.for_still_images()
        self.size = self.engine.net.settings.width, self.engine.net.settings.height
        self._this_thread = local()
        self._latest_outputs: list[Tensor] = []

    def run(self, x: Tensor) -> NDArray[np.float32]:
        outputs = self._this_thread.outputs = self._latest_outputs = self.engine(x)
        return outputs[-1].flatten().numpy(force=True)

    def decode(
        self, size: tuple[int, int], thresh: float, relative: bool, letter_box: bool
    ) -> list[list[Record]]:
        """Return each image's boxes from the last `run` on this thread, or else on any thread."""
        get_head_options(self.engine.net)  # This raises if the network is not a detector.
        outputs = getattr(self._this_thread, "outputs", self._latest_outputs)
        if not outputs:
            raise DusknetError("there are no boxes before the first predict_image")
        boxes, objectness, probabilities = self.engine.net.decode(outputs)
        boxes = unletterbox_boxes(
            boxes, [Resize.from_sizes(size, self.size, letter_box)] * len(boxes)
        )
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
    """Do nothing, because dusknet needs no setting up."""


def load_net(cfg: AnyPath, weights: AnyPath | None, clear: int = 0) -> Net:
    return Net(cfg, weights)


def load_net_custom(cfg: AnyPath, weights: AnyPath | None, clear: int = 0, batch: int = 1) -> Net:
    """Load a network. It runs batches of any size, so `batch` is ignored."""
    return Net(cfg, weights)


def load_meta(data: AnyPath) -> Meta:
    project = DataFile(os.fsdecode(data))
    names = [line.text.encode() for line in read_lines(project.find_file("names", "labels"))]
    if (classes := project.options.classes or len(names)) > len(names):
        raise project.section.make_error(f"the names file has only {len(names)} names", "classes")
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
    return net.run(Resize(net.size, net.size).apply(view_as_tensor(image)))


def predict_image_letterbox(net: Net, image: IMAGE) -> NDArray[np.float32]:
    return net.run(
        Resize.from_sizes((image.w, image.h), net.size, letter_box=True).apply(
            view_as_tensor(image)
        )
    )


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
    """Return the boxes of the latest prediction, and store their count in `num[0]`."""
    net.engine.net.check_tree_options(hier, map)
    records = net.decode((w, h), thresh, bool(relative), bool(letter))[0]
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
    """Detect in a batch. `image.data` must hold `batch_size` images of the network's size."""
    net.engine.net.check_tree_options(hier, map)
    net.run(view_as_tensor(image, (batch_size, *net.engine.net.shapes[INPUT])))
    by_image = net.decode((w, h), thresh, bool(relative), bool(letter))
    return [BatchEntry(len(records), records) for records in by_image]


def detect_image(
    network: Net,
    class_names: Sequence[str],
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple[str, str, Box]]:
    """Detect like AlexeyAB's darknet.py, which sorts the confidences as strings, ascending."""
    network.engine.net.check_tree_options(hier_thresh)
    predict_image(network, image)
    (records,) = network.decode((image.w, image.h), thresh, relative=False, letter_box=False)
    if nms:
        do_nms_sort(records, len(records), len(class_names), nms)
    detections = decode_detection(remove_negatives(records, class_names, len(records)))
    return sorted(detections, key=lambda each: each[1])


def detect(
    net: Net,
    meta: Meta,
    image: AnyPath,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
) -> list[tuple[bytes, float, Box]]:
    """Detect like pjreddie's darknet.py: letterbox, apply class-agnostic NMS, sort best first."""
    net.engine.net.check_tree_options(hier_thresh)
    predict_image_letterbox(net, loaded := load_image(image))
    (records,) = net.decode((loaded.w, loaded.h), thresh, relative=False, letter_box=True)
    if nms:
        do_nms_obj(records, len(records), meta.classes, nms)
    return sorted(remove_negatives(records, meta.names, len(records)), key=lambda each: -each[1])


def classify(net: Net, meta: Meta, im: IMAGE) -> list[tuple[bytes, float]]:
    pairs = zip(meta.names, predict_image_letterbox(net, im).tolist(), strict=False)
    return sorted(pairs, key=lambda each: -each[1])

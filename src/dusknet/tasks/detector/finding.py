"""From images to boxes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dusknet.compiler.engine import Engine
from dusknet.data.fitting import Fit, as_input, boxes_in_images, check_takes_images
from dusknet.data.scanning import batch_size, readable_batches
from dusknet.errors import DusknetError
from dusknet.formats.found import Found
from dusknet.formats.images import Pixels
from dusknet.layers.head import HeadOptions
from dusknet.network import Network
from dusknet.ops.nms import nms

USUAL_NMS = 0.45


@dataclass(frozen=True)
class Search:
    thresh: float
    nms: float
    letter_box: bool = False
    """Keep the aspect ratio even if neither the cfg nor the dialect asks for it."""
    proposals: bool = False
    """Ignore the classes, and score each box by its objectness."""

    def __post_init__(self) -> None:
        for name, value in ("thresh", self.thresh), ("nms", self.nms):
            if not 0 <= value <= 1:
                raise DusknetError(f"{name} must be from 0 to 1, not {value}")


def last_head(net: Network) -> HeadOptions:
    """The options that speak for the whole detector. Raises if the network is none."""
    if not net.heads:
        raise DusknetError("is not a detector: it has no [yolo] or the like", net.net_section.path)
    *others, last = net.heads.values()
    for head in others:
        if head.options.classes != last.options.classes:
            cause = (
                f"classes={head.options.classes} differs from classes={last.options.classes} "
                f"in the [{last.section.name}] on line {last.section.line}"
            )
            raise head.section.error(cause, "classes")
    check_takes_images(net)
    return last.options


class Detector:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._net = engine.for_still_images(), engine.net
        self._head = last_head(engine.net)
        self._size = engine.net.settings.width, engine.net.settings.height
        self.batch = batch_size(engine.net.settings, engine.device)

    def find(self, images: Sequence[Pixels], search: Search) -> list[Found]:
        """What is in these RGB images, run as one batch."""
        letter_box = (
            search.letter_box or self._net.settings.letter_box or self._net.dialect.letter_box
        )
        sizes = [(image.shape[1], image.shape[0]) for image in images]
        fits = [Fit.of(size, self._size, letter_box) for size in sizes]
        inputs = [fit.apply(self._upload(image)) for fit, image in zip(fits, images, strict=True)]
        return self.select(self._engine(torch.cat(inputs)), fits, sizes, search)

    def scan(self, paths: Sequence[Path], search: Search) -> Iterator[tuple[int, Found]]:
        """Each readable file's index and boxes."""
        for images in readable_batches(paths, self.batch):
            yield from zip(images, self.find(list(images.values()), search), strict=True)

    def select(
        self, outputs: list[Tensor], fits: list[Fit], sizes: list[tuple[int, int]], search: Search
    ) -> list[Found]:
        """Decode the heads' outputs, and keep what passes the threshold and NMS."""
        boxes, objectness, probabilities = self._net.predictions(outputs)
        boxes = boxes_in_images(boxes, fits)
        scores = (
            objectness[..., None] if search.proposals else objectness[..., None] * probabilities
        )
        passes = (scores > search.thresh) & boxes.isfinite().all(-1, keepdim=True)
        image, box_id, kind = passes.nonzero(as_tuple=True)
        columns = image, boxes[image, box_id], scores[image, box_id, kind], kind, box_id

        if search.nms > 0:
            beta = None if search.proposals else self._head.nms_beta
            kept = nms(columns[1], columns[2], image * scores.shape[2] + kind, search.nms, beta)
            columns = tuple(column[kept] for column in columns)  # type: ignore[assignment]
        owner, *fields = (column.cpu().numpy() for column in columns)
        order = np.lexsort((-fields[1], owner))
        by_image = np.split(order, np.searchsorted(owner[order], range(1, len(sizes))))
        return [
            Found(fields[0][rows], fields[1][rows], fields[2][rows], fields[3][rows], size)
            for rows, size in zip(by_image, sizes, strict=True)
        ]

    def _upload(self, image: Pixels) -> Tensor:
        return as_input(image, self._net.settings.channels, self._engine.device)

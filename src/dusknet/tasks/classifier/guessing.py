"""From images to class probabilities."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dusknet.compiler.engine import Engine
from dusknet.data.fitting import check_takes_images, to_input
from dusknet.data.scanning import choose_batch_size, read_batches
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels
from dusknet.network import Network
from dusknet.tasks.classifier.views import Views, crop_centre, letterbox


def count_classes(net: Network) -> int:
    """Raises if the network is no classifier."""
    if net.heads:
        raise DusknetError("is a detector, not a classifier", net.net_section.path)
    check_takes_images(net)
    return math.prod(net.shapes[len(net.layers) - 1])


class Classifier:
    def __init__(self, engine: Engine) -> None:
        self.classes = count_classes(engine.net)
        self._engine, self._net = engine.for_still_images(), engine.net
        self.batch = choose_batch_size(engine.net.settings, engine.device)
        boxed = engine.net.dialect.letter_box
        self.usual_views: Views = letterbox if boxed else crop_centre

    def probabilities(self, images: Sequence[Pixels], views: Views) -> Tensor:
        """(images, classes), on the host. Views of one size run together."""
        s, device = self._net.settings, self._engine.device
        by_size: dict[torch.Size, list[tuple[int, Tensor]]] = defaultdict(list)
        for number, image in enumerate(images):
            for view in views(to_input(image, s.channels, device), (s.width, s.height)):
                by_size[view.shape].append((number, view))

        totals, counts = torch.zeros(len(images), self.classes), torch.zeros(len(images), 1)
        for group in by_size.values():
            for start in range(0, len(group), self.batch):
                numbers, inputs = zip(*group[start : start + self.batch], strict=True)
                owners = torch.tensor(numbers)
                totals.index_add_(0, owners, self._answers(torch.cat(inputs)))
                counts.index_add_(0, owners, torch.ones(len(owners), 1))
        return totals / counts

    def scan(self, paths: Sequence[Path], views: Views) -> Iterator[tuple[int, Tensor]]:
        """Each readable file's index and probabilities."""
        for images in read_batches(paths, self.batch):
            yield from zip(images, self.probabilities([*images.values()], views), strict=True)

    def _answers(self, inputs: Tensor) -> Tensor:
        output = self._net.class_probabilities(self._engine(inputs)[0])
        if output.shape[1] != self.classes:
            cause = "has more outputs for a larger image, so it takes only its own size"
            raise DusknetError(cause, self._net.net_section.path)
        return output.cpu()


def take_top_k(probabilities: Tensor, top: int) -> list[tuple[int, float]]:
    """The likeliest classes, in order, with their probabilities."""
    values, classes = probabilities.topk(min(top, len(probabilities)))
    return list(zip(classes.tolist(), values.tolist(), strict=True))

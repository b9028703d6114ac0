"""Classification: crop each image into views, and average their class probabilities."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from dusknet.data.resize import Resize, check_takes_images, get_size, to_input
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels
from dusknet.inference.engine import Engine
from dusknet.inference.stream import choose_batch_size, read_batches
from dusknet.model.network import Network

Size = tuple[int, int]
Views = Callable[[Tensor, Size], list[Tensor]]
"""From an image and the network's width and height to batches of inputs."""
_SCALES = 7, 9, 10, 11, 12  # sevenths of the network's size: 224, 288, 320, 352 and 384 at 224


def crop_centre(image: Tensor, network: Size) -> list[Tensor]:
    return [Resize.covering(get_size(image), network).apply(image)]


def letterbox(image: Tensor, network: Size) -> list[Tensor]:
    return [Resize.of(get_size(image), network, letter_box=True).apply(image)]


def stretch(image: Tensor, network: Size) -> list[Tensor]:
    return [Resize(network, network).apply(image)]


def scale_to_cover(image: Tensor, network: Size) -> list[Tensor]:
    return stretch(image, Resize.covering(get_size(image), network).inner)


def crop_ten(image: Tensor, network: Size) -> list[Tensor]:
    """The corners and the centre of an image a seventh larger, and their mirror images."""
    (width, height), (across, down) = network, (side // 7 for side in network)
    (larger,) = stretch(image, (width + across, height + down))
    corners = (0, 0), (across, 0), (0, down), (across, down), (across // 2, down // 2)
    return _mirrored_too([larger[..., y : y + height, x : x + width] for x, y in corners])


def scale_five_ways(image: Tensor, network: Size) -> list[Tensor]:
    sizes = ((network[0] * scale // 7, network[1] * scale // 7) for scale in _SCALES)
    return _mirrored_too([view for size in sizes for view in scale_to_cover(image, size)])


def _mirrored_too(views: list[Tensor]) -> list[Tensor]:
    return views + [view.flip(-1) for view in views]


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

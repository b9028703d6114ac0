"""Classification: make crops or rescaled copies (views) of an image, and average their scores."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dusknet.data.prefetch import batched
from dusknet.data.resize import Resize, check_takes_images, get_size, to_input
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels
from dusknet.inference.engine import Engine
from dusknet.inference.stream import choose_batch_size
from dusknet.model.network import Network

Size = tuple[int, int]
Views = Callable[[Tensor, Size], list[Tensor]]
"""A function that makes network inputs (views) from an image and the network's (width, height)."""

# The scales of `scale_five_ways`, in sevenths of the network's size. For 224 they span 224 to 384.
_SEVENTHS = 7, 9, 10, 11, 12


class Classifier:
    """A `Predictor` that averages class probabilities over crops or rescalings of each image."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._net = engine.for_still_images(), engine.net
        self.classes = count_classes(engine.net)
        self.batch_size = choose_batch_size(engine.net.settings, engine.device)
        self.default_views: Views = letterbox if engine.net.dialect.letter_box else crop_centre

    def predict(self, images: Sequence[Pixels], views: Views) -> list[Tensor]:
        """Return each image's class probabilities as a CPU tensor, averaged over its views."""
        by_size: dict[torch.Size, list[tuple[int, Tensor]]] = defaultdict(list)
        for index, image in enumerate(images):
            for view in self.preprocess(image, views):
                by_size[view.shape].append((index, view))

        totals, counts = torch.zeros(len(images), self.classes), torch.zeros(len(images), 1)
        for same_size in by_size.values():
            for batch in batched(same_size, self.batch_size):
                indices, inputs = zip(*batch, strict=True)
                owners = torch.tensor(indices)
                totals.index_add_(0, owners, self.forward(torch.cat(inputs)))
                counts.index_add_(0, owners, torch.ones(len(owners), 1))
        return list(totals / counts)

    def preprocess(self, image: Pixels, views: Views) -> list[Tensor]:
        settings = self._net.settings
        x = to_input(image, settings.channels, self._engine.device)
        return views(x, (settings.width, settings.height))

    def forward(self, inputs: Tensor) -> Tensor:
        output = self._net.to_class_probabilities(self._engine(inputs)[0])
        if output.shape[1] != self.classes:
            cause = "has more outputs for a larger image, so it takes only its own size"
            raise DusknetError(cause, self._net.net_section.path)
        return output.cpu()


def count_classes(net: Network) -> int:
    """Return the number of outputs. Raise if the network is not an image classifier."""
    if net.heads:
        raise DusknetError("is a detector, not a classifier", net.net_section.path)
    check_takes_images(net)
    return net.classes


def take_top_k(probabilities: Tensor, k: int) -> list[tuple[int, float]]:
    values, class_ids = probabilities.topk(min(k, len(probabilities)))
    return list(zip(class_ids.tolist(), values.tolist(), strict=True))


def crop_centre(image: Tensor, size: Size) -> list[Tensor]:
    return [Resize.cover(get_size(image), size).apply(image)]


def letterbox(image: Tensor, size: Size) -> list[Tensor]:
    return [Resize.from_sizes(get_size(image), size, letter_box=True).apply(image)]


def stretch(image: Tensor, size: Size) -> list[Tensor]:
    return [Resize(size, size).apply(image)]


def scale_to_cover(image: Tensor, size: Size) -> list[Tensor]:
    """Scale the image, keeping its aspect ratio, until it covers `size`. Do not crop it."""
    return stretch(image, Resize.cover(get_size(image), size).inner)


def crop_ten(image: Tensor, size: Size) -> list[Tensor]:
    """Scale to 8/7 of `size`, crop the four corners and the centre, and mirror each crop."""
    width, height = size
    spare_x, spare_y = width // 7, height // 7
    (larger,) = stretch(image, (width + spare_x, height + spare_y))
    origins = (0, 0), (spare_x, 0), (0, spare_y), (spare_x, spare_y), (spare_x // 2, spare_y // 2)
    return _add_mirrored([larger[..., y : y + height, x : x + width] for x, y in origins])


def scale_five_ways(image: Tensor, size: Size) -> list[Tensor]:
    sizes = ((size[0] * sevenths // 7, size[1] * sevenths // 7) for sevenths in _SEVENTHS)
    return _add_mirrored([view for each in sizes for view in scale_to_cover(image, each)])


def _add_mirrored(views: list[Tensor]) -> list[Tensor]:
    return views + [view.flip(-1) for view in views]

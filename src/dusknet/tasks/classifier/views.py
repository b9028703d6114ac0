"""The ways to show an image to a classifier. The answers to several views are averaged."""

from collections.abc import Callable

from torch import Tensor

from dusknet.data.fitting import Resize, get_size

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

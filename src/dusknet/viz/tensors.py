"""Turning image tensors and convolution filters into pictures."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from dusknet.viz.draw import tile_pictures

_FILTERS_SHOWN, _TILE = 32, (33, 33)


def to_picture(image: Tensor) -> Image.Image:
    """Convert a (C, H, W) tensor of 1 or 3 channels to RGB. Values are clipped to [0, 1]."""
    levels = (image.detach().float().nan_to_num(0).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.expand(3, -1, -1).permute(1, 2, 0).numpy(force=True))


def draw_filters(layers: Sequence[Tensor]) -> Image.Image:
    """Draw a row of filters for each layer. Of a non-RGB filter, draw the strongest channel."""
    pictures = []
    for weight in layers:
        shown = weight.detach()[:_FILTERS_SHOWN]
        if shown.shape[1] != 3:
            strongest = shown.square().sum((2, 3), keepdim=True).argmax(1, keepdim=True)
            shown = shown.take_along_dim(strongest, 1)
        levels = 0.5 + shown / shown.abs().amax((1, 2, 3), keepdim=True) / 2
        row = [to_picture(each).resize(_TILE, Image.Resampling.NEAREST) for each in levels]
        pictures += row + [Image.new("RGB", _TILE, "white")] * (_FILTERS_SHOWN - len(row))
    return tile_pictures(pictures, _FILTERS_SHOWN)

"""[crop]: a centre crop at inference, and a random crop with colour jitter in training."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.devices import to_full_precision
from dusknet.formats.options import NonNegativeFloat, Positive, PositiveFloat
from dusknet.model.layers.base import BuildContext, Layer


@dataclass(frozen=True, kw_only=True)
class CropOptions:
    crop_height: Positive = 1
    crop_width: Positive = 1
    flip: bool = False
    angle: NonNegativeFloat = 0.0
    saturation: PositiveFloat = 1.0
    exposure: PositiveFloat = 1.0
    shift: float = 0.0
    """Training adds a random value within ±`shift`/2 to each channel. A batch shares the values."""
    noadjust: bool = False
    """If set, values stay in the range 0 to 1 instead of being rescaled to between -1 and 1."""


class Crop(Layer):
    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        self.options = context.section.read(CropOptions)

    def forward(self, x: Tensor) -> Tensor:
        o, (height, width) = self.options, x.shape[2:]
        if height < o.crop_height or width < o.crop_width:
            cause = f"cannot crop {o.crop_width} x {o.crop_height} from {width} x {height}"
            raise self.section.make_error(cause, "crop_width")
        if self.training:
            y = self._crop_randomly(self._jitter_colour(to_full_precision(x))).to(x.dtype)
            y = y.contiguous(memory_format=torch.channels_last)
        else:
            top, left = (height - o.crop_height) // 2, (width - o.crop_width) // 2
            y = x[:, :, top : top + o.crop_height, left : left + o.crop_width]
        y = y if o.noadjust else 2 * y - 1
        if self.training and o.shift:
            return y + y.new_empty(y.shape[1], 1, 1).uniform_(-0.5, 0.5) * o.shift
        return y

    def _jitter_colour(self, x: Tensor) -> Tensor:
        """Jitter HSV saturation and exposure, working directly on the RGB values."""
        o = self.options
        if o.saturation == o.exposure == 1:
            return x
        saturation, exposure = (_draw_factors(x, most) for most in (o.saturation, o.exposure))
        return exposure * x.amax(1, keepdim=True).lerp(x, saturation)

    def _crop_randomly(self, x: Tensor) -> Tensor:
        o, (height, width) = self.options, x.shape[2:]
        shift_x, shift_y, mirror, turn = x.new_empty(4, len(x), 1, 1).uniform_(-0.5, 0.5)
        # These coordinates are in pixels from the input's centre.
        across = _make_offsets(o.crop_width, x) + shift_x * (width - o.crop_width)
        down = _make_offsets(o.crop_height, x)[:, None] + shift_y * (height - o.crop_height)
        if o.flip:
            across = across.where(mirror < 0, -across)
        if o.angle:
            radians = 2 * math.radians(o.angle) * turn
            cos, sin = radians.cos(), radians.sin()
            across, down = cos * across - sin * down, sin * across + cos * down
        grid = torch.stack(torch.broadcast_tensors(across * (2 / width), down * (2 / height)), -1)
        return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _make_offsets(pixels: int, like: Tensor) -> Tensor:
    return torch.arange(pixels, dtype=like.dtype, device=like.device) - (pixels - 1) / 2


def _draw_factors(images: Tensor, most: float) -> Tensor:
    """Return a random factor per image: a value from 1 to `most`, or its reciprocal."""
    signed = images.new_empty(len(images), 1, 1, 1).uniform_(-1, 1)
    return (1 + (most - 1) * signed.abs()) ** signed.sign()

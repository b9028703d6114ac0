"""Fitting an image to the network's input as Darknet does, and boxes back to the image."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

_LETTERBOX_GREY = 0.5


@dataclass(frozen=True)
class Fit:
    """The widths and heights of the network's input, and of the image within it."""

    outer: tuple[int, int]
    inner: tuple[int, int]

    @classmethod
    def of(cls, image: tuple[int, int], network: tuple[int, int], letter_box: bool) -> Self:
        (width, height), (outer_width, outer_height) = image, network
        if not letter_box:
            return cls(network, network)
        if outer_width * height < outer_height * width:
            return cls(network, (outer_width, max(1, height * outer_width // width)))
        return cls(network, (max(1, width * outer_height // height), outer_height))

    def apply(self, image: Tensor) -> Tensor:
        """Resize a float (1, C, H, W) image: bilinear, corners aligned, no antialiasing."""
        resized = F.interpolate(image, self.inner[::-1], mode="bilinear", align_corners=True)
        if self.inner == self.outer:
            return resized
        across, down = self.outer[0] - self.inner[0], self.outer[1] - self.inner[1]
        padding = across // 2, across - across // 2, down // 2, down - down // 2
        return F.pad(resized, padding, value=_LETTERBOX_GREY)


def boxes_in_images(boxes: Tensor, fits: list[Fit]) -> Tensor:
    """(N, boxes, 4) from fractions of the network's input to fractions of each image."""
    shares = [[fit.inner[axis] / fit.outer[axis] for axis in (0, 1)] for fit in fits]
    share = boxes.new_tensor(shares)[:, None]
    return torch.cat([(boxes[..., :2] - 0.5) / share + 0.5, boxes[..., 2:] / share], -1)

"""Changing an image by the gradient of a layer: to excite the layer, or to match it."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.data.resize import Resize, get_size
from dusknet.model.layers.base import Shape
from dusknet.model.network import Network

_OCTAVE, _JITTER = 4 / 3, 8


@dataclass(frozen=True, kw_only=True)
class NightmareOptions:
    layer: int
    iters: int = 10
    rate: float = 0.04
    zoom: float = 1.0
    rotate: float = 0.0
    norm: bool = True
    # To excite:
    range: int = 1
    octaves: int = 4
    thresh: float = 1.0
    # To match:
    momentum: float = 0.9
    lambda_: float = 0.01
    smooth: int = 1


def amplify_features(net: Network, image: Tensor, dream: NightmareOptions) -> Iterator[Tensor]:
    """The image after each round of amplifying what the layers near `dream.layer` see in it."""
    lowest = dream.layer - dream.range // 2
    layers = range(max(0, lowest), min(len(net.layers), lowest + dream.range))
    sizes = [
        tuple(max(1, int(side / _OCTAVE**octave)) for side in image.shape[2:])
        for octave in range(dream.octaves)
    ]
    for size in sizes:
        net.shape_at(layers[-1], Shape(image.shape[1], *size))
    while True:
        for _ in range(dream.iters):
            pull = _excitement(
                net, image, random.choice(layers), random.choice(sizes), dream.thresh
            )
            image = (image + dream.rate * (_standardized(pull) if dream.norm else pull)).clamp(0, 1)
        yield image
        image = _drifted(image, dream)


def reconstruct_image(net: Network, original: Tensor, dream: NightmareOptions) -> Iterator[Tensor]:
    """Noise, after each round of moving it toward the original's output at `dream.layer`."""
    size = net.settings.width, net.settings.height
    original = Resize.of(get_size(original), size, letter_box=True).apply(original)
    (goal,) = net.walk(original, [dream.layer])
    image, velocity = torch.rand_like(original), torch.zeros_like(original)
    side = 2 * dream.smooth + 1
    while True:
        for _ in range(dream.iters):
            (output,) = net.walk(probe := image.detach().requires_grad_(), [dream.layer])
            (pull,) = torch.autograd.grad(output, probe, goal - output)
            if dream.norm:  # so that a steady pull moves the image at `rate`
                pull = (1 - dream.momentum) * _standardized(pull)
            around = F.avg_pool2d(image, side, 1, dream.smooth, count_include_pad=False)
            velocity = dream.momentum * velocity + pull + dream.lambda_ * side**2 * (around - image)
            image = (image + dream.rate * velocity).clamp(0, 1)
        yield image
        image = _drifted(image, dream)


def _excitement(
    net: Network, image: Tensor, layer: int, size: tuple[int, ...], thresh: float
) -> Tensor:
    """The gradient of the outputs that stand out, seen at another size, shift and handedness."""
    shift = [random.randrange(-_JITTER, _JITTER) for _ in range(2)]
    mirror = [-1] * random.randrange(2)
    probe = _resized(image.roll(shift, (2, 3)), size).flip(mirror).requires_grad_()
    (output,) = net.walk(probe, [layer])
    standing_out = output * (output > output.mean() + thresh * output.std(correction=0))
    (pull,) = torch.autograd.grad(output, probe, standing_out)
    return _resized(pull.flip(mirror), image.shape[2:]).roll([-n for n in shift], (2, 3))


def _standardized(pull: Tensor) -> Tensor:
    return pull / pull.square().mean().sqrt().clamp(min=1e-30)


def _resized(image: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def _drifted(image: Tensor, dream: NightmareOptions) -> Tensor:
    if dream.zoom == 1 and not dream.rotate:
        return image
    (width, height), turn = get_size(image), dream.rotate
    cos, sin = dream.zoom * math.cos(turn), dream.zoom * math.sin(turn)
    matrix = image.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(matrix, list(image.shape), align_corners=False)
    return F.grid_sample(image, grid, padding_mode="border", align_corners=False)

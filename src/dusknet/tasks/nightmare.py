"""Gradient ascent on an image: DeepDream, and reconstructing an image from a layer's output."""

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
    # Only `amplify_features` uses the next three options.
    range: int = 1
    octaves: int = 4
    thresh: float = 1.0
    # Only `reconstruct_image` uses the remaining options.
    momentum: float = 0.9
    lambda_: float = 0.01
    smooth: int = 1


def amplify_features(net: Network, image: Tensor, options: NightmareOptions) -> Iterator[Tensor]:
    """Amplify the outputs of the layers near `options.layer`. Yield the image after each round."""
    lowest = options.layer - options.range // 2
    layers = range(max(0, lowest), min(len(net.layers), lowest + options.range))
    sizes = [
        tuple(max(1, int(side / _OCTAVE**octave)) for side in image.shape[2:])
        for octave in range(options.octaves)
    ]
    for size in sizes:
        net.infer_shape(layers[-1], Shape(image.shape[1], *size))
    while True:
        for _ in range(options.iters):
            layer, size = random.choice(layers), random.choice(sizes)
            grad = _compute_gradient(net, image, layer, size, options.thresh)
            step = _normalize(grad) if options.norm else grad
            image = (image + options.rate * step).clamp(0, 1)
        yield image
        image = _zoom_and_rotate(image, options)


def reconstruct_image(net: Network, source: Tensor, options: NightmareOptions) -> Iterator[Tensor]:
    """Optimise noise until its layer output matches `source`'s. Yield the image each round."""
    size = net.settings.width, net.settings.height
    source = Resize.from_sizes(get_size(source), size, letter_box=True).apply(source)
    (target,) = net.run_layers(source, [options.layer])
    image, velocity = torch.rand_like(source), torch.zeros_like(source)
    side = 2 * options.smooth + 1
    while True:
        for _ in range(options.iters):
            (output,) = net.run_layers(probe := image.detach().requires_grad_(), [options.layer])
            (grad,) = torch.autograd.grad(output, probe, target - output)
            if options.norm:  # Scale so that the velocity of a constant gradient settles at 1.
                grad = (1 - options.momentum) * _normalize(grad)
            blurred = F.avg_pool2d(image, side, 1, options.smooth, count_include_pad=False)
            smoothing = options.lambda_ * side**2 * (blurred - image)
            velocity = options.momentum * velocity + grad + smoothing
            image = (image + options.rate * velocity).clamp(0, 1)
        yield image
        image = _zoom_and_rotate(image, options)


def _compute_gradient(
    net: Network, image: Tensor, layer: int, size: tuple[int, ...], thresh: float
) -> Tensor:
    """Return the image gradient that boosts a layer's largest outputs, with random jitter."""
    shift = [random.randrange(-_JITTER, _JITTER) for _ in range(2)]
    mirror = [-1] if random.randrange(2) else []
    probe = _resize(image.roll(shift, (2, 3)), size).flip(mirror).requires_grad_()
    (output,) = net.run_layers(probe, [layer])
    largest = output * (output > output.mean() + thresh * output.std(correction=0))
    (grad,) = torch.autograd.grad(output, probe, largest)
    return _resize(grad.flip(mirror), image.shape[2:]).roll([-n for n in shift], (2, 3))


def _normalize(grad: Tensor) -> Tensor:
    return grad / grad.square().mean().sqrt().clamp(min=1e-30)


def _resize(image: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(image, size, mode="bilinear", align_corners=True)


def _zoom_and_rotate(image: Tensor, options: NightmareOptions) -> Tensor:
    if options.zoom == 1 and not options.rotate:
        return image
    width, height = get_size(image)
    cos, sin = options.zoom * math.cos(options.rotate), options.zoom * math.sin(options.rotate)
    matrix = image.new_tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(matrix, list(image.shape), align_corners=False)
    return F.grid_sample(image, grid, padding_mode="border", align_corners=False)

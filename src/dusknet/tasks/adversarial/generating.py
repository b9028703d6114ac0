"""Running a generator."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from dusknet.layers.base import Shape


def sample_noise(count: int, shape: Shape, device: torch.device) -> Tensor:
    noise = torch.randn(count, *shape, device=device)
    return noise / torch.linalg.vector_norm(noise, dim=(1, 2, 3), keepdim=True)


def interpolate_noise(stops: Tensor, steps: int) -> Iterator[Tensor]:
    """For each of these unit vectors, the steps along the sphere to the next, at an even pace."""
    shard = torch.arange(1, steps + 1, device=stops.device).view(-1, 1, 1, 1) / steps
    for start, end in pairwise([*stops, stops[0]]):
        angle = math.acos(float((start * end).sum().clamp(-0.999999, 0.999999)))
        yield (((1 - shard) * angle).sin() * start + (shard * angle).sin() * end) / math.sin(angle)

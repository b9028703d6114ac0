"""The least time that a network's convolutions need, with everything else fused away."""

import math
from functools import cache

import torch

from dusknet import Network
from dusknet.devices import choose_dtype, time_on_host
from dusknet.model.layers.convolutional import Convolutional

_RUNS = 5


def estimate_floor_seconds(net: Network, batch: int, device: torch.device) -> float:
    """Sum each convolution's roofline time: the longer of its memory traffic and arithmetic."""
    operations_a_second, values_a_second = _measure_ceilings(device)
    total = 0.0
    for index, layer in enumerate(net.layers):
        if isinstance(layer, Convolutional):
            activations = math.prod(net.shapes[layer.sources[0]]) + math.prod(net.shapes[index])
            moving = (batch * activations + layer.weight.numel()) / values_a_second
            total += max(moving, batch * layer.count_flops(net.shapes[index]) / operations_a_second)
    return total


@cache
def _measure_ceilings(device: torch.device) -> tuple[float, float]:
    """Measure operations and values a second, with a large matrix product and a large copy."""
    side, dtype = 2048 if device.type == "cpu" else 8192, choose_dtype(None, device)
    a, b = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, 16 * side**2, dtype=dtype, device=device)
    multiplying = time_on_host(lambda: a @ b, device, _RUNS)
    copying = time_on_host(lambda: target.copy_(source), device, _RUNS)
    return 2 * side**3 / multiplying, 2 * len(source) / copying

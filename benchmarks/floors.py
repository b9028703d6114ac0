"""The least time that a network's convolutions need, with everything else fused away."""

import math
from functools import cache

import torch

from dusknet import Network
from dusknet.devices import choose_dtype, time_on_host
from dusknet.model.layers.convolutional import Convolutional

_RUNS = 5
_SIDE = 8192
# Winograd's method does this fraction of a 3x3 layer's multiplications, with tiles of 4x4 pixels.
_WINOGRAD_BY_STRIDE = {(1, 1): 36 / 144, (2, 2): 81 / 144}


def estimate_floor_seconds(net: Network, batch: int, device: torch.device) -> float:
    """Sum each convolution's least time.

    On a GPU that is the longer of its memory traffic and its arithmetic. A CPU can keep activations
    in cache and use Winograd's method, so only the multiplications that it cannot avoid count.
    """
    total = 0.0
    for index, layer in enumerate(net.layers):
        if not isinstance(layer, Convolutional):
            continue
        operations, o = batch * layer.count_flops(net.shapes[index]), layer.options
        if device.type == "cpu":
            from benchmarks.cpu_peak import measure_cpu_peak  # A GPU's benchmarks need no Numba.

            fraction = _WINOGRAD_BY_STRIDE.get(o.window_stride, 1) if o.size == 3 else 1
            total += fraction * operations / measure_cpu_peak()
        else:
            operations_a_second, values_a_second = _measure_gpu_ceilings(device)
            activations = math.prod(net.shapes[layer.sources[0]]) + math.prod(net.shapes[index])
            moving = (batch * activations + layer.weight.numel()) / values_a_second
            total += max(moving, operations / operations_a_second)
    return total


@cache
def _measure_gpu_ceilings(device: torch.device) -> tuple[float, float]:
    """Measure operations and values a second, with a large matrix product and a large copy."""
    dtype = choose_dtype(None, device)
    a, b = torch.randn(2, _SIDE, _SIDE, dtype=dtype, device=device)
    source, target = torch.ones(2, 16 * _SIDE**2, dtype=dtype, device=device)
    multiplying = time_on_host(lambda: a @ b, device, _RUNS)
    copying = time_on_host(lambda: target.copy_(source), device, _RUNS)
    return 2 * _SIDE**3 / multiplying, 2 * len(source) / copying

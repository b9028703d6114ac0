"""Estimating how much the int8 version of each layer would change the network's results.

Running the network once for each layer would take minutes. To first order, a layer changes a result
by the dot product of its own error and that result's gradient. If the results are summed with
random signs, one backward pass gives every layer a number whose square is, on average, the sum of
its squared changes to all the results (Hutchinson's estimator).
"""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.model.layers.base import Layer
from dusknet.model.network import Network

# Distant parts of a layer's output change different results. So it is split into a grid, and each
# cell's dot product is squared. That keeps the estimate's mean, and lowers its variance.
_GRID_SIDE = 4
_TINY = 1e-12
# No loss acts on the boxes of the background, so their sizes can vanish or overflow.
_MIN_BOX_SIDE, _MAX_LOG_SIZE = 0.01, 20


def estimate_errors(
    net: Network, int8_layers: Mapping[int, Layer], inputs: Iterable[Tensor]
) -> dict[int, float]:
    """Return the mean squared change of the results that each of `int8_layers` would cause alone.

    The results are the scores and, for a detector, the boxes' centres and sides relative to their
    size. Results with low scores are discarded in use, so each is weighted by its probability, or
    for a detector by the square of its score.
    """
    errors, total_weight = dict.fromkeys(int8_layers, 0.0), _TINY
    generator = torch.Generator()

    def add_error(index: int, difference: Tensor, gradient: Tensor) -> None:
        changes = (difference * gradient).sum(1)
        rows, columns = (min(_GRID_SIDE, side) for side in changes.shape[1:])
        means = F.adaptive_avg_pool2d(changes, (rows, columns))
        errors[index] += float((means * (changes.numel() / means.numel())).square().sum())

    def visit(index: int, layer: Layer, sources: list[Tensor]) -> Tensor:
        output = layer(*sources)
        if index in int8_layers:
            with torch.no_grad():
                difference = int8_layers[index](*sources) - output
            # The hook goes on a new view, so that no other layer's output shares it.
            output = output.view_as(output)
            output.register_hook(partial(add_error, index, difference))
        return output

    for x in inputs:
        with torch.enable_grad():
            outputs = net.run_layers(x.clone().requires_grad_(), net.output_layers, visit)
            results, weights = _list_results(net, outputs)
            signs = torch.randint(2, results.shape, generator=generator) * 2 - 1
            (results * weights.sqrt() * signs).sum().backward()
        total_weight += float(weights.sum())
    return {index: error / total_weight for index, error in errors.items()}


def _list_results(net: Network, outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the results, and the weight of each."""
    if not net.heads:
        probabilities = net.to_class_probabilities(outputs[0])
        return probabilities, probabilities.detach().abs()
    boxes, objectness, probabilities = net.decode([x.clamp(max=_MAX_LOG_SIZE) for x in outputs])
    scores = objectness[..., None] * probabilities.amax(2, keepdim=True)
    sizes = boxes[..., 2:].detach().abs().clamp(min=_MIN_BOX_SIDE).tile(2)
    results = torch.cat([boxes / sizes, scores], 2)
    return results, scores.detach().square().expand_as(results)

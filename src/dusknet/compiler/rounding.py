"""The pass that makes a binary network in half precision take the signs that it took in training.

There, weights and sums are rounded before batch norm. Folding it would move that rounding and turn
a thousandth of the first layer's signs, which a few layers later has become a fifth.
"""

import torch
from torch import Tensor
from torch.fx import Graph

from dusknet.compiler.bits import xnor_convolutions
from dusknet.compiler.editing import arguments, calls, only_user
from dusknet.compiler.fusing import is_image
from dusknet.ops.batch_norm import EPSILON, batch_norm
from dusknet.ops.convolve import convolve

_PAST_A_TIE = 2**-9


def round_as_in_training(graph: Graph) -> None:
    binary = xnor_convolutions(graph)
    for node in calls(graph, convolve) if binary else ():
        x, weight, bias, geometry = arguments(node)
        if (node in binary or is_image(x)) and (norm := only_user(node, batch_norm)):
            _, scale, shift, (mean, variance), *rest = arguments(norm)
            threshold = mean - shift * (variance + EPSILON).sqrt() / scale
            unrounded = _between_halves(threshold)
            if node in binary:  # whose sums have so few digits that they can tie
                unrounded += _PAST_A_TIE * (unrounded - unrounded.half())
            move = (unrounded - threshold).nan_to_num(0, 0, 0)
            node.args = x, weight.half().to(weight), bias, geometry
            norm.args = node, scale, shift, (mean + move, variance), *rest


def _between_halves(threshold: Tensor) -> Tensor:
    """What a sum must pass, for its nearest half to pass the threshold."""
    nearest = threshold.half()
    other = nearest.nextafter(((threshold - nearest) * torch.inf).half())
    return (nearest.to(threshold) + other) / 2

"""The pass that makes a binary network in half precision take the signs that it took in training.

There, weights and sums are rounded before batch norm. Folding it would move that rounding and flip
a thousandth of the first layer's signs, which a few layers later has become a fifth.
"""

import torch
from torch import Tensor
from torch.fx import Graph

from dusknet.compiler.bits import find_xnor_convolutions
from dusknet.compiler.editing import find_calls, find_sole_user, get_args
from dusknet.compiler.fusing import is_image
from dusknet.ops.batch_norm import EPSILON, batch_norm
from dusknet.ops.convolve import convolve

_PAST_A_TIE = 2**-9  # of the way to a half: just more than the error of folding in fp32


def round_as_in_training(graph: Graph) -> None:
    binary = find_xnor_convolutions(graph)
    for node in find_calls(graph, convolve) if binary else ():
        x, weight, bias, geometry = get_args(node)
        if (node in binary or is_image(x)) and (norm := find_sole_user(node, batch_norm)):
            _, scale, shift, (mean, variance), *rest = get_args(norm)
            threshold = mean - shift * (variance + EPSILON).sqrt() / scale
            boundary = _between_halves(threshold, scale)
            if node in binary:  # its sums can land on the boundary, and then round to the even half
                boundary += _PAST_A_TIE * (boundary - boundary.half())
            move = (boundary - threshold).nan_to_num(0, 0, 0)  # a scale of 0 has no threshold
            node.args = x, weight.half().to(weight), bias, geometry
            norm.args = node, scale, shift, (mean + move, variance), *rest


def _between_halves(threshold: Tensor, scale: Tensor) -> Tensor:
    """What a sum must pass for its nearest half to pass the threshold, or to equal it."""
    nearest = threshold.half()
    side = torch.where(threshold == nearest, -scale, threshold - nearest)
    return (nearest.to(threshold) + nearest.nextafter((side * torch.inf).half())) / 2

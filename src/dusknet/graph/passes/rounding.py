"""The passes that make a binary network round in fp16 inference where it rounded in training.

Training rounds the weights to fp16, and then each convolution's sums, before it applies batch norm.
Folding batch norm into the weights moves those roundings. That is harmless in a float network, but
in a binary one it flips a few signs, and each flipped sign flips more in the next layer.
"""

from dataclasses import replace

import numpy as np
from torch.fx import Graph, Node

from dusknet.graph.edit import find_calls, find_sole_user, get_args, is_image
from dusknet.kernels.specs import Floats, Rounding
from dusknet.ops.batch_norm import batch_norm, stack_statistics
from dusknet.ops.binary import binarize_inputs
from dusknet.ops.convolve import convolve
from dusknet.ops.fused import fused_convolve
from dusknet.ops.int8 import fake_quantize


def record_batch_norm(graph: Graph) -> None:
    """Save what `unfold_batch_norm` needs, for each convolution on which a later sign depends.

    This also rounds its weights to fp16, so that unfolding can recover them exactly.
    """
    before_signs = _find_nodes_before_signs(graph)
    for node in find_calls(graph, convolve):
        x, weight, bias, _ = get_args(node)
        norm, is_int8 = find_sole_user(node, batch_norm), x.target is fake_quantize
        if norm and node in before_signs and bias is None and not is_int8:
            _, scale, shift, running, *_ = get_args(norm)
            node.meta["norm"] = stack_statistics(scale, shift, running).float().numpy(force=True)
            node.update_arg(1, weight.half().to(weight))


def unfold_batch_norm(graph: Graph) -> None:
    """Move each recorded batch norm out of its kernel's weights and into the epilogue."""
    for node in find_calls(graph, fused_convolve):
        if "norm" not in node.meta:
            continue
        (x, conv, _), (mean, gain, bias) = get_args(node), node.meta["norm"]
        # A kernel's scale is never negative, so the gain's sign stays in the weights.
        mean, scale = np.sign(gain) * mean, np.abs(gain)
        weight = conv.weight if conv.binary else _divide_out(scale, conv.weight)
        magnitude = _divide_out(scale, conv.scale) if conv.binary else None
        conv = replace(conv, weight=weight, scale=scale)
        if not is_image(x):  # Training's kernel for the first layer does not round its sums.
            conv = replace(conv, bias=bias, rounding=Rounding(mean, magnitude))
        node.update_arg(1, conv)


def _find_nodes_before_signs(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target is binarize_inputs or node in found:
            found.update(node.all_input_nodes)
    return found


def _divide_out(scale: Floats, folded: Floats) -> Floats:
    """Return the fp16 values that `scale` turned into `folded`, whose first axis is the filters."""
    divisor = np.where(scale > 0, scale, 1).reshape(-1, *[1] * (folded.ndim - 1))
    return (folded / divisor).astype(np.float16).astype(np.float32)

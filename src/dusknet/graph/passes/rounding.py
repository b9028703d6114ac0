"""The passes that make a binary network round in fp16 inference where it rounded in training.

Training rounds the weights to fp16, and then each convolution's sums, before it applies batch norm.
Folding batch norm into the weights moves those roundings. That is harmless in a float network, but
in a binary one it flips a few signs, and each flipped sign flips more in the next layer.

The other passes match only folded convolutions. So batch norm is recorded here, folded as usual,
and unfolded again once the kernels have been chosen.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import find_calls, find_sole_user, get_args, is_image
from dusknet.kernels.specs import Floats, Rounding
from dusknet.ops.batch_norm import batch_norm, stack_statistics
from dusknet.ops.binary import binarize_inputs
from dusknet.ops.convolve import convolve, fits_first_layer
from dusknet.ops.fused import fused_convolve
from dusknet.ops.int8 import fake_quantize

_DEVIATIONS = 100  # Every sum is assumed to lie within this many standard deviations of the mean.


def record_batch_norm(graph: Graph) -> None:
    """Record the batch norm of each convolution that comes before an XNOR layer.

    The convolution's weights are rounded to fp16 now, so that unfolding recovers them exactly.
    """
    before_xnor = _find_xnor_ancestors(graph)
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        norm, is_int8 = find_sole_user(node, batch_norm), x.target is fake_quantize
        if not (norm and node in before_xnor and bias is None and not is_int8):
            continue
        _, scale, shift, running, *_ = get_args(norm)
        if _sums_fit_fp16(*running):
            node.meta["norm"] = stack_statistics(scale, shift, running).float().numpy(force=True)
            # Training's kernel for a small first layer keeps its sums in fp32.
            node.meta["rounds_sums"] = not (is_image(x) and fits_first_layer(weight, geometry))
            node.update_arg(1, weight.half().to(weight))


def unfold_batch_norm(graph: Graph) -> None:
    """Move each recorded batch norm out of its kernel's weights and into the epilogue."""
    for node in find_calls(graph, fused_convolve):
        if "norm" not in node.meta:
            continue
        (_, conv, _), (mean, gain, bias) = get_args(node), node.meta["norm"]
        # A kernel's scale is never negative, so the gain's sign stays in the weights.
        mean, scale = np.sign(gain) * mean, np.abs(gain)
        weight = conv.weight if conv.binary else _unfold(conv.weight, scale)
        magnitude = _unfold(conv.scale, scale) if conv.binary else None
        conv = replace(conv, weight=weight, scale=scale)
        if node.meta["rounds_sums"]:
            conv = replace(conv, bias=bias, rounding=Rounding(mean, magnitude))
        node.update_arg(1, conv)


def _find_xnor_ancestors(graph: Graph) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.target is binarize_inputs or node in found:
            found.update(node.all_input_nodes)
    return found


def _sums_fit_fp16(mean: Tensor, variance: Tensor) -> bool:
    """Whether a layer's sums stay within fp16's range. They may not if it was trained in fp32."""
    return bool((mean.abs() + _DEVIATIONS * variance.sqrt()).half().isfinite().all())


def _unfold(folded: Floats, scale: Floats) -> Floats:
    """Divide each filter by its scale, and round it to fp16. The first axis indexes the filters."""
    divisor = np.where(scale > 0, scale, 1).reshape(-1, *[1] * (folded.ndim - 1))
    return (folded / divisor).astype(np.float16).astype(np.float32)

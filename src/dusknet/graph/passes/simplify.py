"""The passes that rewrite convolutions and pools without inserting kernels."""

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from dusknet.graph.edit import add_after, find_calls, find_sole_user, get_args, replace_node
from dusknet.kernels.specs import PadValue
from dusknet.ops.activations import activate
from dusknet.ops.batch_norm import batch_norm, to_affine
from dusknet.ops.binary import binarize_inputs
from dusknet.ops.convolve import convolve
from dusknet.ops.resample import max_pool


def fold_batch_norm(graph: Graph) -> None:
    for node in find_calls(graph, convolve):
        if (norm := find_sole_user(node, batch_norm)) is None:
            continue
        x, weight, bias, geometry = get_args(node)
        _, scale, shift, running, activation, _ = get_args(norm)
        gain, offset = to_affine(scale, shift, running)
        bias = offset if bias is None else gain * bias + offset
        node.args = x, weight * gain.view(-1, 1, 1, 1), bias, geometry
        output = node if activation == "linear" else add_after(node, activate, node, activation)
        replace_node(norm, output)


def pad_binary_inputs(graph: Graph, pad_value: PadValue) -> None:
    """Pad the input of each XNOR convolution left in floats with `pad_value`, as bit kernels do."""
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        if pad_value and geometry.padding and x.target is binarize_inputs:
            channels, *size = x.meta["shape"]
            shape = channels, *(side + 2 * geometry.padding for side in size)
            widths = [geometry.padding] * 4
            padded = add_after(x, F.pad, x, widths, "constant", pad_value, shape=shape)
            node.args = padded, weight, bias, geometry._replace(padding=0)


def cascade_pools(graph: Graph) -> None:
    """Turn SPP into SPPF: compute each large stride-1 max pool from a smaller one's output."""
    latest: dict[Node, tuple[Node, int]] = {}
    for node in find_calls(graph, max_pool):
        x, size, stride, padding = get_args(node)
        if stride != (1, 1) or size % 2 == 0 or padding != size - 1:
            continue
        smaller, covered = latest.get(x, (x, 1))
        if covered < size:
            node.args = smaller, size - covered + 1, stride, size - covered
            latest[x] = node, size


def cast_weights(graph: Graph, dtype: torch.dtype) -> None:
    """Cast the weights of unfused convolutions. Run this last: other passes need fp32 weights."""
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        weight = weight.to(dtype, memory_format=torch.channels_last)
        node.args = x, weight, None if bias is None else bias.to(dtype), geometry

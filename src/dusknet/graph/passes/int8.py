"""The passes that keep activations as bytes from one int8 convolution to the next.

An int8 layer is traced as a float convolution of rounded weights, after a `fake_quantize`. A node
whose values are bytes has their `Quantization` in its `meta`.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import (
    add_after,
    find_calls,
    get_args,
    is_image,
    is_kernel_output,
    replace_node,
)
from dusknet.kernels.specs import ConvSpec, Quantization
from dusknet.ops.fused import fused_convolve
from dusknet.ops.int8 import fake_quantize, quantize, quantize_weights
from dusknet.ops.resample import max_pool, upsample

Quantizer = Callable[[Tensor, Quantization], Tensor]


def skip_rounding_the_image(graph: Graph) -> None:
    """Let an int8 first layer run as a float one. An image has too few channels for tensor cores.

    Its weights stay rounded, and the image itself came from bytes, so the result hardly changes.
    """
    for node in find_calls(graph, fake_quantize):
        if is_image(image := get_args(node)[0]):
            replace_node(node, image)


def quantize_convolutions(graph: Graph, alignment: int) -> None:
    """Make each fused convolution after a `fake_quantize` read bytes, and write them if it can."""
    for node in find_calls(graph, fused_convolve):
        x, conv, residual = get_args(node)
        if x.target is not fake_quantize:
            continue
        source, quantization = get_args(x)
        x, conv = _add_quantizer(quantize, source, quantization), _to_int8(conv, quantization)
        if residual and residual.target is fake_quantize:
            source, quantization = get_args(residual)
            residual = _add_quantizer(quantize, source, quantization)
            conv = replace(conv, residual_quantization=quantization)
        node.args = x, conv, residual  # type: ignore[assignment]
    graph.eliminate_dead_code()
    _hoist_quantizers(graph, quantize, alignment)
    _fuse_quantizers(graph)


def spread_fake_quantizers(graph: Graph) -> None:
    """Round before and after each pool and concat, so that another runtime can run it on bytes."""
    for node in find_calls(graph, fake_quantize):
        source, quantization = get_args(node)
        node.args = ()  # The node is replaced, so it must not be found as a user of `source`.
        replace_node(node, _add_quantizer(fake_quantize, source, quantization))
    for node in _hoist_quantizers(graph, fake_quantize, 1):
        replace_node(node, add_after(node, fake_quantize, node, node.meta["quantization"]))


def _to_int8(conv: ConvSpec, quantization: Quantization) -> ConvSpec:
    integers, scales = quantize_weights(torch.from_numpy(conv.weight).permute(0, 3, 1, 2))
    weight = integers.permute(0, 2, 3, 1).contiguous().numpy()
    scale = conv.scale * scales.numpy() * quantization.scale
    return replace(conv, weight=weight, scale=scale, input_quantization=quantization)


def _add_quantizer(quantizer: Quantizer, x: Node, quantization: Quantization) -> Node:
    """Return a node that rounds `x`. All readers that round it alike share one."""
    for user in x.users:
        if user.target is quantizer and user.args[1] == quantization:
            return user
    return add_after(x, quantizer, x, quantization, quantization=quantization)


def _hoist_quantizers(graph: Graph, quantizer: Quantizer, alignment: int) -> list[Node]:
    """Round the inputs of pools, concats and slices instead of their outputs. Return those nodes.

    The result is the same, because rounding keeps the order of the values.
    """
    passed = []
    for node in reversed(list(graph.nodes)):
        if [user.target for user in node.users] != [quantizer]:
            continue
        if not (_only_selects_values(node) and _is_aligned(node, alignment)):
            continue
        (user,) = node.users
        _, quantization = get_args(user)
        for source in node.all_input_nodes:
            node.replace_input_with(source, _add_quantizer(quantizer, source, quantization))
        node.meta["quantization"] = quantization
        replace_node(user, node)
        passed.append(node)
    return passed


def _only_selects_values(node: Node) -> bool:
    match node.target, get_args(node)[1:]:
        case Tensor.__getitem__, [(slice(start=None, stop=None), slice(step=None))]:
            return True
        case torch.cat, [1]:
            return True
    return node.target in (max_pool, upsample)


def _is_aligned(node: Node, alignment: int) -> bool:
    channels = (each.meta["shape"][0] for each in (node, *node.all_input_nodes))
    return all(count % alignment == 0 for count in channels)


def _fuse_quantizers(graph: Graph) -> None:
    """Requantise in a convolution's epilogue, unless a later node needs the floats too."""
    for node in find_calls(graph, quantize):
        output, quantization = get_args(node)
        if not is_kernel_output(output) or len(output.users) > 1:
            continue
        kernel, _ = get_args(output)
        if not (conv := get_args(kernel)[1]).binary and len(kernel.users) == 1:
            kernel.update_arg(1, replace(conv, output_quantization=quantization))
            output.meta["quantization"] = quantization
            replace_node(node, output)

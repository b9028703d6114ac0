"""Merging layers into one convolution, which takes fewer launches and less memory traffic."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from operator import getitem

import numpy as np
import torch
from torch.fx import Graph, Node

from dusknet.graph.edit import (
    FLOATS,
    add_after,
    find_calls,
    find_sole_user,
    get_args,
    is_image,
    is_kernel_output,
    replace_node,
)
from dusknet.kernels.backend import Backend
from dusknet.ops.activations import activate_head
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.fused import fused_convolve, view_channels
from dusknet.ops.resample import max_pool

_POINTWISE = Geometry((1, 1), 0)


def merge_first_pool(graph: Graph, backend: Backend) -> None:
    """Let the first layer's kernel apply the max pool that halves its output, as in a ResNet."""
    for pool in find_calls(graph, max_pool):
        output, size, stride, padding = get_args(pool)
        if not (is_kernel_output(output) and find_sole_user(output, max_pool)):
            continue
        node, _ = get_args(output)
        x, conv, residual = get_args(node)
        is_plain = is_image(x) and len(node.users) == 1 and not residual and conv.groups == 1
        pooled = replace(conv, pool_size=size)
        if is_plain and (stride, padding) == ((2, 2), size - 1) and backend.can_pool(pooled):
            node.update_arg(1, pooled)
            node.meta["shape"] = output.meta["shape"] = pool.meta["shape"]
            node.meta["layers"] = node.meta["layers"] | pool.meta["layers"]
            replace_node(pool, output)


def merge_head_branches(graph: Graph) -> None:
    """Turn a head's concat of 1x1 convolutions into one convolution of their concatenated inputs.

    A decoupled head predicts its boxes and its classes in separate branches. With block-diagonal
    weights one kernel does both, and the head's activation can be fused into that kernel.
    """
    for concat in find_calls(graph, torch.cat):
        parts, axis = get_args(concat)
        is_head = axis == 1 and find_sole_user(concat, activate_head)
        if not (is_head and all(map(_is_pointwise_branch, parts))):
            continue
        inputs, weights, biases, _ = zip(*map(get_args, parts), strict=True)
        weight = torch.block_diag(*(each.flatten(1) for each in weights))[..., None, None]
        shape = weight.shape[1], *concat.meta["shape"][1:]
        layers = concat.meta["layers"].union(*(part.meta["layers"] for part in parts))
        x = add_after(concat, torch.cat, list(inputs), 1, shape=shape)
        merged = convolve, x, weight, torch.cat(biases), _POINTWISE
        replace_node(concat, add_after(x, *merged, shape=concat.meta["shape"], layers=layers))
        for part in set(parts):
            graph.erase_node(part)


def _is_pointwise_branch(node: Node) -> bool:
    if node.target is not convolve or len(node.users) > 1:
        return False
    _, weight, _, geometry = get_args(node)
    return weight.shape[2:] == (1, 1) and geometry == _POINTWISE


def merge_siblings(graph: Graph, backend: Backend) -> None:
    """Run fused convolutions that differ only in their filters as one, and slice its output.

    Outputs that a concat reads must stay in its buffer, so they merge only if they are adjacent.
    """
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in find_calls(graph, fused_convolve):
        x, conv, residual = get_args(node)
        # `_merge` concatenates only the weights, the scales and the biases.
        has_more_tables = conv.rounding or conv.head_activation is not None
        is_special = conv.binary or conv.groups > 1 or has_more_tables
        output, *others = node.users
        writes_bits = others or get_args(output)[1] != FLOATS
        alignment = (
            backend.byte_alignment if conv.output_quantization else backend.channel_alignment
        )
        if not (is_special or writes_bits or residual or is_image(x) or conv.count % alignment):
            concats = tuple(user for user in output.users if user.target is torch.cat)
            geometry = conv.size, conv.stride, conv.padding, conv.dilation
            epilogue = conv.activation, conv.slope, conv.output_quantization
            siblings[x, geometry, epilogue, *concats].append(output)
    for outputs in siblings.values():
        concats = tuple(user for user in outputs[0].users if user.target is torch.cat)
        if len(outputs) == 1 or len(concats) > 1:
            continue
        if not concats:
            _merge(outputs)
            continue
        parts, axis = get_args(concats[0])
        positions = [index for index, part in enumerate(parts) if part in outputs]
        first, end = positions[0], positions[-1] + 1
        if axis == 1 and end - first == len(outputs):
            concats[0].update_arg(0, [*parts[:first], _merge(parts[first:end]), *parts[end:]])


def _merge(outputs: list[Node]) -> Node:
    """Replace the convolutions that give `outputs` with one, and return its whole output."""
    nodes = [get_args(output)[0] for output in outputs]
    convs = [get_args(node)[1] for node in nodes]
    conv = replace(
        convs[0],
        weight=np.concatenate([each.weight for each in convs]),
        scale=np.concatenate([each.scale for each in convs]),
        bias=np.concatenate([each.bias for each in convs]),
    )
    earliest = min(nodes)
    meta = {
        "shape": (conv.count, *earliest.meta["shape"][1:]),
        "layers": set().union(*(node.meta["layers"] for node in nodes)),
    }
    merged = add_after(earliest, fused_convolve, earliest.args[0], conv, None, **meta)
    whole, start = add_after(merged, getitem, merged, FLOATS), 0
    if conv.output_quantization:
        whole.meta["quantization"] = conv.output_quantization
    for node, output, each in zip(nodes, outputs, convs, strict=True):
        view = add_after(output, view_channels, whole, start, start + each.count)
        replace_node(output, view)
        node.graph.erase_node(node)
        start += each.count
    return whole

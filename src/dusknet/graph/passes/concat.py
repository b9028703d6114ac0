"""Keeping activations in the kernels' buffers, and fusing concats into their producers."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import add_after, get_args, replace_node
from dusknet.graph.passes.fuse_conv import (
    is_image,
    is_kernel_output,
)
from dusknet.ops import fused
from dusknet.ops.fused import fused_convolve
from dusknet.ops.resample import max_pool, upsample

_MAKERS = fused.copy_to_buffer, fused.resample, fused.view_channels, fused.concat_buffers
_COPY = 1, (1, 1), 0, 1  # as `resample` takes it


def is_buffer(node: Node) -> bool:
    return is_kernel_output(node) or node.target in _MAKERS


def keep_in_buffers(graph: Graph, granule: int, takes_image: bool) -> None:
    """What lies between kernels joins them, and what PyTorch makes for them is copied in."""
    copies: dict[Node, Node] = {}

    def mapped(x: Node) -> Node:
        if not is_buffer(x) and x not in copies:
            copies[x] = add_after(x, fused.copy_to_buffer, x)
        return copies.get(x, x)

    for node in list(graph.nodes):
        x, *rest = get_args(node) or (None,)
        if node.target is fused_convolve:
            filters, residual = rest
            direct = filters.binary or (takes_image and is_image(x) and not filters.depthwise)
            node.args = x if direct else mapped(x), filters, residual and mapped(residual)
        elif node.target is torch.cat and rest == [1] and any(map(is_buffer, x)):
            if all(part.meta["shape"][0] % granule == 0 for part in x[:-1]):
                _join(node, [*map(mapped, x)])
            else:
                node.meta.setdefault(
                    "fallback", f"maps join only at multiples of {granule} channels"
                )
        elif isinstance(x, Node) and is_buffer(x) and (same := _on_a_map(node, granule)):
            replace_node(node, add_after(node, *same))


def _on_a_map(node: Node, granule: int) -> tuple[Any, ...] | None:
    x, *rest = get_args(node)
    if node.target is max_pool:
        return fused.resample, x, *rest, 1
    if node.target is upsample:
        return fused.resample, x, *_COPY[:-1], *rest
    match node.target, rest:
        case Tensor.__getitem__, [(slice(start=None, stop=None), slice(step=None) as channels)]:
            start, stop, _ = channels.indices(x.meta["shape"][0])
            return None if start % granule else (fused.view_channels, x, start, stop)
    return None


def _join(node: Node, parts: list[Node]) -> None:
    """A map has one place, so a part that already has its own is copied."""
    joined, start, placed = add_after(node, fused.concat_buffers, []), 0, []
    for part in parts:
        if part.target is fused.view_channels or "place" in part.meta:
            part = add_after(joined.prev, fused.resample, part, *_COPY, shape=part.meta["shape"])
            part.meta["layers"] = node.meta["layers"]
        part.meta["place"] = joined, start
        placed.append(part)
        start += part.meta["shape"][0]
    joined.args = (placed,)
    replace_node(node, joined)

"""The passes that put float layers on our kernels, and keep their maps in place."""

from dataclasses import replace as changed
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.compiler.editing import add_after, find_calls, find_sole_user, get_args, replace_node
from dusknet.compiler.fusing import fuse, is_image, is_kernel_output, make_float_spec
from dusknet.ops import maps
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.max_pool import max_pool
from dusknet.ops.signs import fused_convolve
from dusknet.ops.squash import activate_head, to_head_coefficients
from dusknet.ops.upsample import upsample

_MAKERS = maps.copy_to_buffer, maps.resample, maps.view_channels, maps.concat_buffers
_COPY = 1, (1, 1), 0, 1  # as `resample` takes it
_SMALL_WINDOW = 72


def is_buffer(node: Node) -> bool:
    return is_kernel_output(node) or node.target in _MAKERS


def fuse_convolutions(graph: Graph, fewest_filters: int) -> None:
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        if obstacle := _explain_float_fallback(weight, geometry, fewest_filters):
            node.meta.setdefault("fallback", obstacle)
        else:
            fuse(node, x, make_float_spec(weight, bias, geometry), curves=True)


def fuse_head_activations(graph: Graph) -> None:
    """The result is fp32 whatever the other maps are, so it must be an output and nothing else."""
    for node in find_calls(graph, activate_head):
        x, *options = get_args(node)
        is_output = all(user.op == "output" for user in node.users)
        if not (is_output and is_kernel_output(x) and find_sole_user(x, activate_head)):
            continue
        (fused, _), blend = get_args(x), to_head_coefficients(*options).numpy(force=True)
        source, filters, residual = get_args(fused)
        if filters.curve == "logistic" and not blend[0].any():  # the sigmoid came before
            blend, filters = blend[[1, 0, 2]], changed(filters, curve=None)
        if (
            not (filters.binary or filters.curve or residual or is_image(source))
            and filters.slope == 1
        ):
            fused.update_arg(1, changed(filters, blend=blend))
            fused.meta["layers"] = fused.meta["layers"] | node.meta["layers"]
            replace_node(node, x)


def keep_in_buffers(graph: Graph, granule: int, takes_image: bool) -> None:
    """What lies between kernels joins them, and what PyTorch makes for them is copied in."""
    copies: dict[Node, Node] = {}

    def mapped(x: Node) -> Node:
        if not is_buffer(x) and x not in copies:
            copies[x] = add_after(x, maps.copy_to_buffer, x)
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
        return maps.resample, x, *rest, 1
    if node.target is upsample:
        return maps.resample, x, *_COPY[:-1], *rest
    match node.target, rest:
        case Tensor.__getitem__, [(slice(start=None, stop=None), slice(step=None) as channels)]:
            start, stop, _ = channels.indices(x.meta["shape"][0])
            return None if start % granule else (maps.view_channels, x, start, stop)
    return None


def _join(node: Node, parts: list[Node]) -> None:
    """A map has one place, so a part that already has its own is copied."""
    joined, start, placed = add_after(node, maps.concat_buffers, []), 0, []
    for part in parts:
        if part.target is maps.view_channels or "place" in part.meta:
            part = add_after(joined.prev, maps.resample, part, *_COPY, shape=part.meta["shape"])
            part.meta["layers"] = node.meta["layers"]
        part.meta["place"] = joined, start
        placed.append(part)
        start += part.meta["shape"][0]
    joined.args = (placed,)
    replace_node(node, joined)


def _explain_float_fallback(weight: Tensor, geometry: Geometry, fewest_filters: int) -> str | None:
    filters, window = len(weight), weight[0].numel()
    if geometry.groups > 1 and geometry.groups != filters * weight.shape[1]:
        return "our kernels take no groups of several channels"
    if geometry.dilation > 1:
        return "our kernels take no dilation"
    if filters < fewest_filters and window > _SMALL_WINDOW:
        return "so few filters would leave our vectors nearly empty"
    return None

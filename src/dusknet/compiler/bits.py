"""The passes that keep signs packed from one XNOR convolution to the next."""

from collections.abc import Callable
from dataclasses import replace as changed
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.compiler.editing import add_after, arguments, calls, replace
from dusknet.compiler.fusing import (
    SIGNS,
    as_filters,
    fuse,
    is_image,
    is_kernel_output,
)
from dusknet.kernels.filters import Border
from dusknet.kernels.maps import WORD, words_for
from dusknet.ops.activations import SIGN_KEEPING, activate
from dusknet.ops.binarize import binarize_inputs
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.max_pool import max_pool
from dusknet.ops.signs import join_signs, pack_signs, pool_signs, upsample_signs
from dusknet.ops.upsample import upsample

_ON_SIGNS: dict[object, Callable[..., Tensor]] = {max_pool: pool_signs, upsample: upsample_signs}


def xnor_convolutions(graph: Graph) -> list[Node]:
    return [node for node in calls(graph, convolve) if arguments(node)[0].target is binarize_inputs]


def pack_convolutions(graph: Graph, border: Border) -> None:
    for node in xnor_convolutions(graph):
        signs, weight, bias, geometry = arguments(node)
        magnitudes = weight.abs().flatten(1)
        gain = magnitudes.amax(1)
        obstacle = _obstacle(geometry)
        if not obstacle and not (magnitudes == gain[:, None]).all():
            obstacle = "the weights are not finite"
        if obstacle:
            node.meta["fallback"] = obstacle
            continue
        (x,) = arguments(signs)
        packed = add_after(signs, pack_signs, x, shape=_packed_shape(x))
        fuse(node, packed, changed(as_filters(weight > 0, gain, bias, geometry), border=border))


def fuse_first_layer(graph: Graph) -> None:
    """The first layer has the largest output of all. Where signs are wanted of it, write those."""
    for node in calls(graph, convolve):
        x, weight, bias, geometry = arguments(node)
        if is_image(x) and not _obstacle(geometry) and _leads_to_signs(node):
            # With batch norm's gain taken out again, the weights round as they did in training.
            gain = node.meta.get("gain", torch.ones_like(bias)).abs()
            unfolded = weight / gain.where(gain > 0, 1).view(-1, 1, 1, 1)
            fuse(node, x, as_filters(unfolded, gain, bias, geometry))


def hoist_signs(graph: Graph) -> None:
    """Take each sign as early as it is known. Floats that nothing else reads are then dead."""
    known: dict[Node, Node] = {}

    def signs_of(floats: Node) -> Node:
        pending = [floats]  # not recursive, because a chain of pools may be thousands long
        while pending:
            sources = _sign_sources(node := pending[-1])
            if missing := [source for source in sources if source not in known]:
                pending += reversed(missing)
            elif pending.pop() not in known:
                known[node] = _derive_signs(node, [known[source] for source in sources])
        return known[floats]

    for node in calls(graph, pack_signs):
        replace(node, signs_of(arguments(node)[0]))


def _sign_sources(floats: Node) -> list[Node]:
    """The inputs from whose signs this node's signs follow, if they do."""
    source, *rest = arguments(floats) or (None,)
    if floats.target in _ON_SIGNS or (floats.target is activate and rest[0] in SIGN_KEEPING):
        return [source]
    if floats.target is torch.cat and rest == [1] and _fill_words(source[:-1]):
        return list(source)
    return []


def _derive_signs(floats: Node, source_signs: list[Node]) -> Node:
    source, *rest = arguments(floats) or (None,)
    shape = _packed_shape(floats)
    if is_kernel_output(floats):
        return add_after(floats, getitem, source, SIGNS, shape=shape)
    if not source_signs:
        return add_after(floats, pack_signs, floats, shape=shape, fallback=_why_floats(floats))
    if floats.target is activate:
        return source_signs[0]
    if floats.target is torch.cat:
        return add_after(floats, join_signs, source_signs, shape=shape)
    return add_after(floats, _ON_SIGNS[floats.target], *source_signs, *rest, shape=shape)


def _why_floats(node: Node) -> str:
    if node.target is activate:
        return f"{arguments(node)[1]} does not keep its input's sign"
    if node.target is torch.cat:
        return f"signs are joined only in whole words of {WORD} channels"
    return "the step before makes floats"


def _obstacle(geometry: Geometry) -> str | None:
    if geometry.groups > 1:
        return "the binary kernels take no groups"
    if geometry.dilation > 1:
        return "the binary kernels take no dilation"
    return None


def _leads_to_signs(node: Node) -> bool:
    readers = list(node.users)
    while readers:
        reader = readers.pop()
        if reader.target is pack_signs:
            return True
        if reader.target in (activate, max_pool):
            readers += reader.users
    return False


def _packed_shape(floats: Node) -> tuple[int, ...]:
    channels, *size = floats.meta["shape"]
    return words_for(channels), *size


def _fill_words(parts: list[Node]) -> bool:
    return all(part.meta["shape"][0] % WORD == 0 for part in parts)

"""The passes that keep activations as packed bits from one XNOR convolution to the next.

There, weights and sums are rounded before batch norm. Folding it would move that rounding and flip
a thousandth of the first layer's signs, which a few layers later has become a fifth.
"""

from collections.abc import Callable
from dataclasses import replace as changed
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import add_after, find_calls, find_sole_user, get_args, replace_node
from dusknet.graph.passes.fuse_conv import BITS, fuse, is_image, is_kernel_output, make_conv_spec
from dusknet.kernels.buffers import WORD, count_words
from dusknet.kernels.specs import PadValue
from dusknet.ops.activations import SIGN_KEEPING, activate
from dusknet.ops.batch_norm import EPSILON, batch_norm
from dusknet.ops.binary import binarize_inputs, concat_bits, pack_bits, pool_bits, upsample_bits
from dusknet.ops.convolve import Geometry, convolve
from dusknet.ops.resample import max_pool, upsample

_ON_SIGNS: dict[object, Callable[..., Tensor]] = {max_pool: pool_bits, upsample: upsample_bits}
_PAST_A_TIE = 2**-9  # of the way to a half: just more than the error of folding in fp32


def find_xnor_convolutions(graph: Graph) -> list[Node]:
    return [
        node for node in find_calls(graph, convolve) if get_args(node)[0].target is binarize_inputs
    ]


def pack_convolutions(graph: Graph, pad_value: PadValue) -> None:
    for node in find_xnor_convolutions(graph):
        signs, weight, bias, geometry = get_args(node)
        magnitudes = weight.abs().flatten(1)
        gain = magnitudes.amax(1)
        obstacle = _obstacle(geometry)
        if not obstacle and not (magnitudes == gain[:, None]).all():
            obstacle = "the weights are not finite"
        if obstacle:
            node.meta["fallback"] = obstacle
            continue
        (x,) = get_args(signs)
        packed = add_after(signs, pack_bits, x, shape=_packed_shape(x))
        fuse(
            node,
            packed,
            changed(make_conv_spec(weight > 0, gain, bias, geometry), pad_value=pad_value),
        )


def fuse_first_layer(graph: Graph) -> None:
    """The first layer has the largest output of all. Where signs are wanted of it, write those."""
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        if is_image(x) and not _obstacle(geometry) and _leads_to_signs(node):
            # With batch norm's gain taken out again, the weights round as they did in training.
            gain = node.meta.get("gain", torch.ones_like(bias)).abs()
            unfolded = weight / gain.where(gain > 0, 1).view(-1, 1, 1, 1)
            fuse(node, x, make_conv_spec(unfolded, gain, bias, geometry))


def hoist_bit_packing(graph: Graph) -> None:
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

    for node in find_calls(graph, pack_bits):
        replace_node(node, signs_of(get_args(node)[0]))


def _sign_sources(floats: Node) -> list[Node]:
    """The inputs from whose signs this node's signs follow, if they do."""
    source, *rest = get_args(floats) or (None,)
    if floats.target in _ON_SIGNS or (floats.target is activate and rest[0] in SIGN_KEEPING):
        return [source]
    if floats.target is torch.cat and rest == [1] and _fill_words(source[:-1]):
        return list(source)
    return []


def _derive_signs(floats: Node, source_signs: list[Node]) -> Node:
    source, *rest = get_args(floats) or (None,)
    shape = _packed_shape(floats)
    if is_kernel_output(floats):
        return add_after(floats, getitem, source, BITS, shape=shape)
    if not source_signs:
        return add_after(floats, pack_bits, floats, shape=shape, fallback=_why_floats(floats))
    if floats.target is activate:
        return source_signs[0]
    if floats.target is torch.cat:
        return add_after(floats, concat_bits, source_signs, shape=shape)
    return add_after(floats, _ON_SIGNS[floats.target], *source_signs, *rest, shape=shape)


def _why_floats(node: Node) -> str:
    if node.target is activate:
        return f"{get_args(node)[1]} does not keep its input's sign"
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
        if reader.target is pack_bits:
            return True
        if reader.target in (activate, max_pool):
            readers += reader.users
    return False


def _packed_shape(floats: Node) -> tuple[int, ...]:
    channels, *size = floats.meta["shape"]
    return count_words(channels), *size


def _fill_words(parts: list[Node]) -> bool:
    return all(part.meta["shape"][0] % WORD == 0 for part in parts)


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

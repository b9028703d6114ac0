"""The passes that keep activations as packed bits from one XNOR convolution to the next."""

from collections.abc import Callable
from dataclasses import replace
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import (
    BITS,
    add_after,
    find_calls,
    find_sole_user,
    get_args,
    is_image,
    is_kernel_output,
    replace_node,
)
from dusknet.graph.passes.fuse_conv import fuse_epilogue, make_conv_spec
from dusknet.kernels.backend import Backend
from dusknet.kernels.buffers import WORD, count_words
from dusknet.kernels.specs import PadValue
from dusknet.ops.activations import SIGN_KEEPING, activate
from dusknet.ops.batch_norm import batch_norm, to_affine
from dusknet.ops.binary import binarize_inputs, concat_bits, pack_bits, pool_bits, upsample_bits
from dusknet.ops.convolve import convolve
from dusknet.ops.fused import fused_convolve
from dusknet.ops.resample import max_pool, upsample

_BIT_OPS: dict[object, Callable[..., Tensor]] = {max_pool: pool_bits, upsample: upsample_bits}


def find_xnor_convolutions(graph: Graph) -> list[Node]:
    convolutions = find_calls(graph, convolve)
    return [node for node in convolutions if get_args(node)[0].target is binarize_inputs]


def pack_convolutions(graph: Graph, backend: Backend, pad_value: PadValue) -> None:
    """Replace each XNOR convolution by a kernel that reads packed bits."""
    for node in find_xnor_convolutions(graph):
        binarized, weight, bias, geometry = get_args(node)
        magnitudes = weight.abs().flatten(1)
        scale = magnitudes.amax(1)
        conv = replace(make_conv_spec(weight > 0, scale, bias, geometry), pad_value=pad_value)
        if reason := backend.unsupported(conv, "binary"):
            node.meta["fallback"] = reason
        elif not (magnitudes == scale[:, None]).all():
            node.meta["fallback"] = "the weights are not finite"
        else:
            (x,) = get_args(binarized)
            bits = add_after(binarized, pack_bits, x, shape=_to_packed_shape(x))
            fuse_epilogue(node, bits, conv)


def fuse_first_layer(graph: Graph, backend: Backend) -> None:
    """Fuse bit packing into the first, non-binary convolution, whose output is the largest."""
    for node in find_calls(graph, convolve):
        x, weight, bias, geometry = get_args(node)
        if is_image(x) and _is_packed_later(node):
            conv = make_conv_spec(weight, torch.ones(len(weight)), bias, geometry)
            if not backend.unsupported(conv, "binary"):
                fuse_epilogue(node, x, conv)


def hoist_bit_packing(graph: Graph) -> None:
    """Move each `pack_bits` as early as possible, so that pools and concats run on bits."""
    packed: dict[Node, Node] = {}
    for packing in find_calls(graph, pack_bits):
        (floats,) = get_args(packing)
        # Use an explicit stack, because recursion would overflow on thousands of chained pools.
        pending = [floats]
        while pending:
            node = pending[-1]
            sources = _find_bit_sources(node)
            if missing := [source for source in sources if source not in packed]:
                pending += reversed(missing)
            elif pending.pop() not in packed:
                packed[node] = _derive_bits(node, [packed[source] for source in sources])
        replace_node(packing, packed[floats])


def fuse_thresholds(graph: Graph) -> None:
    """Fold a batch norm that feeds only bit packing into the XNOR kernel and shortcut before it.

    Such a batch norm learns the thresholds at which the next layers binarise the shortcut's sum.
    """
    for norm in find_calls(graph, batch_norm):
        floats, scale, shift, running, activation, _ = get_args(norm)
        packing = find_sole_user(norm, pack_bits)
        if not (packing and activation == "linear" and is_kernel_output(floats)):
            continue
        kernel, _ = get_args(floats)
        _, conv, residual = get_args(kernel)
        if conv.binary and residual and len(kernel.users) == 1:
            affine = torch.stack(to_affine(scale, shift, running)).float().numpy(force=True)
            kernel.update_arg(1, replace(conv, bits_affine=affine))
            kernel.meta["layers"] = kernel.meta["layers"] | norm.meta["layers"]
            bits = add_after(floats, getitem, kernel, BITS, shape=packing.meta["shape"])
            replace_node(packing, bits)


def _find_bit_sources(floats: Node) -> list[Node]:
    """Return the node's inputs if their signs alone determine its output's signs, or else []."""
    source, *rest = get_args(floats) or (None,)
    if _is_pooled_as_floats(floats):
        return []
    if floats.target in _BIT_OPS or (floats.target is activate and rest[0] in SIGN_KEEPING):
        return [source]
    if floats.target is torch.cat and rest == [1]:
        return [] if any(part.meta["shape"][0] % WORD for part in source[:-1]) else list(source)
    return []


def _is_pooled_as_floats(node: Node) -> bool:
    """If a kernel needs a pool's floats anyway, packing those is cheaper than pooling bits too."""
    return node.target is max_pool and any(user.target is fused_convolve for user in node.users)


def _derive_bits(floats: Node, source_bits: list[Node]) -> Node:
    source, *rest = get_args(floats) or (None,)
    shape = _to_packed_shape(floats)
    if is_kernel_output(floats):
        return add_after(floats, getitem, source, BITS, shape=shape)
    if not source_bits:
        return add_after(floats, pack_bits, floats, shape=shape, fallback=_explain_packing(floats))
    if floats.target is activate:
        return source_bits[0]
    if floats.target is torch.cat:
        return add_after(floats, concat_bits, source_bits, shape=shape)
    return add_after(floats, _BIT_OPS[floats.target], *source_bits, *rest, shape=shape)


def _explain_packing(node: Node) -> str:
    if node.target is activate:
        return f"{get_args(node)[1]} does not keep its input's sign"
    if node.target is torch.cat:
        return f"bits are concatenated only in whole words of {WORD} channels"
    return "the step before makes floats"


def _is_packed_later(node: Node) -> bool:
    users = list(node.users)
    while users:
        user = users.pop()
        if user.target is pack_bits:
            return True
        if user.target in (activate, max_pool) and not _is_pooled_as_floats(user):
            users += user.users
    return False


def _to_packed_shape(floats: Node) -> tuple[int, ...]:
    channels, *size = floats.meta["shape"]
    return count_words(channels), *size

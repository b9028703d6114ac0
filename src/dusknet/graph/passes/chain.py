"""Joining consecutive convolutions into chains, which a backend runs as one step."""

from dataclasses import replace

from torch.fx import Graph, Node

from dusknet.graph.edit import BITS, find_sole_user, get_args, is_kernel_output
from dusknet.kernels.backend import Backend
from dusknet.ops.fused import fused_convolve


def chain_convolutions(graph: Graph, backend: Backend) -> None:
    """Move a convolution into the chain of its only reader, wherever the backend gains by that."""
    for node in filter(_is_float_convolution, list(graph.nodes)):
        x, conv, residual = get_args(node)
        if not (is_kernel_output(x) and find_sole_user(x, fused_convolve)) or residual is x:
            continue
        earlier, _ = get_args(x)
        source, earlier_conv, earlier_residual = get_args(earlier)
        if earlier_residual or not _is_float_convolution(earlier):
            continue
        if backend.should_chain([*earlier_conv.chain, conv], source.meta["shape"][1:]):
            node.args = source, replace(conv, earlier=earlier_conv.chain), residual
            node.meta["layers"] = earlier.meta["layers"] | node.meta["layers"]
            graph.erase_node(x)
            graph.erase_node(earlier)


def _is_float_convolution(node: Node) -> bool:
    if node.target is not fused_convolve or (conv := get_args(node)[1]).binary or conv.int8:
        return False
    return all(get_args(user)[1] != BITS for user in node.users)

"""Finding, classifying, adding and replacing the nodes of a traced graph."""

from collections.abc import Callable
from operator import getitem
from typing import Any

from torch.fx import Graph, Node

from dusknet.ops import fused, int8

FLOATS, BITS = 0, 1  # `fused_convolve` returns floats or bytes, and then packed bits.
_MAX_IMAGE_CHANNELS = 4
_BUFFER_OPS = (
    fused.copy_to_buffer,
    fused.resample,
    fused.view_channels,
    fused.concat_buffers,
    int8.quantize,
)


def find_calls(graph: Graph, target: Callable[..., Any]) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def find_sole_user(node: Node, target: Callable[..., Any]) -> Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None


def get_args(node: Node) -> tuple[Any, ...]:
    """Return `node.args` typed as `Any`, because FX's own type hint excludes `ConvSpec`."""
    return node.args


def is_image(node: Node) -> bool:
    return node.op == "placeholder" and node.meta["shape"][0] <= _MAX_IMAGE_CHANNELS


def is_kernel_output(node: Node) -> bool:
    return node.target is getitem and get_args(node)[0].target is fused.fused_convolve


def is_buffer(node: Node) -> bool:
    return is_kernel_output(node) or node.target in _BUFFER_OPS


def add_after(node: Node, target: Callable[..., Any], *args: Any, **meta: Any) -> Node:
    """Insert a call right after `node`. The call inherits `node.meta`, updated with `meta`."""
    with node.graph.inserting_after(node):
        added = node.graph.call_function(target, args)
    added.meta = node.meta | meta
    return added


def replace_node(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, lambda user: user is not new)
    if not old.users:
        old.args = ()  # FX remembers an erased node, which would keep its weights in memory.
        old.graph.erase_node(old)

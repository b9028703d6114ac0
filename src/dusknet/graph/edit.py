"""The few edits that passes make to a graph."""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node


def find_calls(graph: Graph, target: Callable[..., Any]) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def get_args(node: Node) -> tuple[Any, ...]:
    """`node.args`, whose declared type knows no tensors."""
    return node.args


def find_sole_user(node: Node, target: Callable[..., Any]) -> Node | None:
    """The one node that reads this one, if there is just one and it calls `target`."""
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None


def add_after(node: Node, target: Callable[..., Any], *given: Any, **meta: Any) -> Node:
    """A new call right after `node`, with its `meta` except for what is named."""
    with node.graph.inserting_after(node):
        added = node.graph.call_function(target, given)
    added.meta = node.meta | meta
    return added


def replace_node(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, lambda user: user is not new)
    if not old.users:
        old.graph.erase_node(old)

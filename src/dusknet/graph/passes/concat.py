"""Keeping activations in preallocated buffers, where a concat needs no copy of its inputs."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from dusknet.graph.edit import add_after, get_args, is_buffer, is_image, replace_node
from dusknet.ops import fused, int8
from dusknet.ops.resample import max_pool, upsample

_NO_POOL = 1, (1, 1), 0  # With this size, stride and padding, `resample` does no pooling.


def keep_in_buffers(graph: Graph, alignment: int, reads_image: bool) -> None:
    """Rewrite the graph so that activations stay in the preallocated buffers that kernels use.

    Pools, upsamples, channel slices and concats become operations on those buffers. A PyTorch
    result is copied into a buffer before a kernel reads it. If `reads_image` is set, the first
    convolution's kernel reads the network's input directly, with no such copy.
    """
    copies: dict[Node, Node] = {}

    def to_buffer(x: Node) -> Node:
        if not is_buffer(x) and x not in copies:
            copies[x] = add_after(x, fused.copy_to_buffer, x)
        return copies.get(x, x)

    for node in list(graph.nodes):
        x, *rest = get_args(node) or (None,)
        if node.target is fused.fused_convolve:
            conv, residual = rest
            direct = conv.binary or (reads_image and is_image(x) and not conv.depthwise)
            node.args = x if direct else to_buffer(x), conv, residual and to_buffer(residual)
        elif node.target is int8.quantize:
            for_convolutions = all(user.target is fused.fused_convolve for user in node.users)
            node.update_arg(0, x if is_image(x) and for_convolutions else to_buffer(x))
        elif node.target is torch.cat and rest == [1] and any(map(is_buffer, x)):
            if all(part.meta["shape"][0] % alignment == 0 for part in x[:-1]):
                _fuse_concat(node, [to_buffer(part) for part in x])
            else:
                node.meta.setdefault("fallback", f"parts are not aligned to {alignment} channels")
        elif isinstance(x, Node) and is_buffer(x) and (call := _match_buffer_op(node, alignment)):
            replace_node(node, add_after(node, *call))


def _match_buffer_op(node: Node, alignment: int) -> tuple[Any, ...] | None:
    """Return the buffer operation and arguments that can replace `node`, or None if none can."""
    x, *rest = get_args(node)
    if node.target is max_pool:
        return fused.resample, x, *rest, 1
    if node.target is upsample:
        return fused.resample, x, *_NO_POOL, *rest
    match node.target, rest:
        case Tensor.__getitem__, [(slice(start=None, stop=None), slice(step=None) as channels)]:
            start, stop, _ = channels.indices(x.meta["shape"][0])
            return None if start % alignment else (fused.view_channels, x, start, stop)
    return None


def _fuse_concat(node: Node, parts: list[Node]) -> None:
    """Make each input's producer write straight into its slice of the concat's output buffer."""
    concat = add_after(node, fused.concat_buffers, [])
    start, slices = 0, []
    for part in parts:
        # An input that is already a slice of another buffer must be copied. `resample` does that.
        if part.target is fused.view_channels or "concat_slice" in part.meta:
            meta = {"shape": part.meta["shape"], "layers": node.meta["layers"]}
            part = add_after(concat.prev, fused.resample, part, *_NO_POOL, 1, **meta)
        part.meta["concat_slice"] = concat, start
        slices.append(part)
        start += part.meta["shape"][0]
    concat.args = (slices,)
    replace_node(node, concat)

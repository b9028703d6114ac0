"""The passes, in order. They edit the graph in place: a copy would keep old weights alive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Graph

from dusknet.devices import DeviceLike, choose_device, choose_dtype
from dusknet.errors import DusknetError
from dusknet.graph.edit import find_calls
from dusknet.graph.passes import binary, concat, fuse_conv, simplify
from dusknet.graph.trace import trace
from dusknet.kernels.backend import Backend, Unavailable, get_backend
from dusknet.kernels.specs import PadValue
from dusknet.log import warn_once
from dusknet.model.layers.base import INPUT, Shape
from dusknet.model.network import Network
from dusknet.ops.convolve import convolve


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype
    xnor_padding: PadValue = 0

    @classmethod
    def chosen(
        cls, device: DeviceLike = None, precision: str | None = None, xnor_padding: PadValue = 0
    ) -> Self:
        """From what a user wrote, checked."""
        if xnor_padding not in (0, -1):
            raise DusknetError(f"xnor_padding must be 0 or -1, not {xnor_padding!r}")
        found = choose_device(device)
        return cls(found, choose_dtype(precision, found), xnor_padding)


@dataclass(frozen=True)
class Program:
    """A network for one image size and any batch."""

    graph: Graph
    target: Target
    backend: Backend | None


def compile_network(
    net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]
) -> Program:
    graph = _folded(net, target, outputs, size)
    kernels = _kernels_for(graph, target)
    takes_image = kernels is not None and kernels.image_type == target.dtype
    on_floats = kernels and kernels.floats
    if kernels:
        binary.pack_convolutions(graph, target.xnor_padding)
        graph.eliminate_dead_code()
    if takes_image:
        binary.fuse_first_layer(graph)
    simplify.pad_binary_inputs(graph, target.xnor_padding)
    if on_floats:
        simplify.cascade_pools(graph)
        fuse_conv.fuse_convolutions(graph, on_floats.fewest_filters)
        fuse_conv.fuse_head_activations(graph)
    binary.hoist_bit_packing(graph)
    graph.eliminate_dead_code()
    if on_floats:
        concat.keep_in_buffers(graph, on_floats.granule, takes_image)
    simplify.cast_weights(graph, target.dtype)
    return Program(graph, target, kernels)


def trace_float_graph(net: Network, target: Target) -> Graph:
    """For the cfg's input size, with none of our kernels."""
    graph = _folded(net, target, net.output_layers, net.shapes[INPUT][1:])
    simplify.pad_binary_inputs(graph, target.xnor_padding)
    graph.eliminate_dead_code()
    return graph


def _folded(net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]) -> Graph:
    net.shape_at(max(outputs), Shape(net.settings.channels, *size))  # for its clear errors
    nothing = torch.empty(0, net.settings.channels, *size, dtype=target.dtype, device=target.device)
    graph = trace(net, nothing, outputs)
    if target.dtype == torch.float16:
        binary.round_as_in_training(graph)
    simplify.fold_batch_norm(graph)
    return graph


def _kernels_for(graph: Graph, target: Target) -> Backend | None:
    needy = binary.find_xnor_convolutions(graph)
    if not find_calls(graph, convolve):
        return None
    try:
        return get_backend(target.device, target.dtype)
    except Unavailable as reason:
        if needy:
            warn_once(f"xnor layers compute in floats, which is slower: {reason}")
        for node in needy or find_calls(graph, convolve):
            node.meta["fallback"] = str(reason)
        return None

"""The passes, in order. They edit the graph in place: a copy would keep old weights alive."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Graph

from dusknet.compiler import bits, float_maps, floats, rounding
from dusknet.compiler.editing import find_calls
from dusknet.compiler.trace import trace
from dusknet.devices import DeviceLike, choose_device, choose_dtype
from dusknet.errors import DusknetError
from dusknet.kernels.filters import PadValue
from dusknet.kernels.inference import InferenceKernels, Unavailable, inference_kernels
from dusknet.layers.base import INPUT, Shape
from dusknet.network import Network
from dusknet.notices import warn_once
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
    kernels: InferenceKernels | None


def compile_network(
    net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]
) -> Program:
    graph = _folded(net, target, outputs, size)
    kernels = _kernels_for(graph, target)
    takes_image = kernels is not None and kernels.image_type == target.dtype
    on_floats = kernels and kernels.floats
    if kernels:
        bits.pack_convolutions(graph, target.xnor_padding)
        graph.eliminate_dead_code()
    if takes_image:
        bits.fuse_first_layer(graph)
    floats.pad_binary_inputs(graph, target.xnor_padding)
    if on_floats:
        floats.cascade_pools(graph)
        float_maps.fuse_convolutions(graph, on_floats.fewest_filters)
        float_maps.fuse_head_activations(graph)
    bits.hoist_bit_packing(graph)
    graph.eliminate_dead_code()
    if on_floats:
        float_maps.keep_in_buffers(graph, on_floats.granule, takes_image)
    floats.cast_weights(graph, target.dtype)
    return Program(graph, target, kernels)


def trace_float_graph(net: Network, target: Target) -> Graph:
    """For the cfg's input size, with none of our kernels."""
    graph = _folded(net, target, net.output_layers, net.shapes[INPUT][1:])
    floats.pad_binary_inputs(graph, target.xnor_padding)
    graph.eliminate_dead_code()
    return graph


def _folded(net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]) -> Graph:
    net.shape_at(max(outputs), Shape(net.settings.channels, *size))  # for its clear errors
    nothing = torch.empty(0, net.settings.channels, *size, dtype=target.dtype, device=target.device)
    graph = trace(net, nothing, outputs)
    if target.dtype == torch.float16:
        rounding.round_as_in_training(graph)
    floats.fold_batch_norm(graph)
    return graph


def _kernels_for(graph: Graph, target: Target) -> InferenceKernels | None:
    needy = bits.find_xnor_convolutions(graph)
    if not find_calls(graph, convolve):
        return None
    try:
        return inference_kernels(target.device, target.dtype)
    except Unavailable as reason:
        if needy:
            warn_once(f"xnor layers compute in floats, which is slower: {reason}")
        for node in needy or find_calls(graph, convolve):
            node.meta["fallback"] = str(reason)
        return None

"""Compiling a network by tracing it and running the optimisation passes in order."""
# The passes edit the graph in place, because a copy would keep the old weights in memory.

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch.fx import Graph

from dusknet.devices import DeviceLike, choose_device, choose_dtype
from dusknet.errors import DusknetError
from dusknet.graph.edit import find_calls
from dusknet.graph.passes import binary, chain, concat, fuse_conv, int8, merge, rounding, simplify
from dusknet.graph.trace import trace
from dusknet.kernels.backend import Backend, Unavailable, get_backend
from dusknet.kernels.specs import PadValue
from dusknet.log import warn_once
from dusknet.model.layers.base import INPUT, Shape
from dusknet.model.network import Network
from dusknet.ops.convolve import convolve
from dusknet.ops.int8 import fake_quantize


@dataclass(frozen=True)
class Target:
    device: torch.device
    dtype: torch.dtype
    xnor_padding: PadValue = 0

    @classmethod
    def from_options(
        cls, device: DeviceLike = None, precision: str | None = None, xnor_padding: PadValue = 0
    ) -> Self:
        """Make a `Target` from a user's options, choosing any device or precision left unset."""
        if xnor_padding not in (0, -1):
            raise DusknetError(f"xnor_padding must be 0 or -1, not {xnor_padding!r}")
        resolved = choose_device(device)
        return cls(resolved, choose_dtype(precision, resolved), xnor_padding)


@dataclass(frozen=True)
class Program:
    """A network compiled for one image size and any batch size."""

    graph: Graph
    target: Target
    backend: Backend | None


def compile_network(
    net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]
) -> Program:
    graph = _prepare(net, target, outputs, size)
    backend = _choose_backend(graph, target)
    reads_image = backend is not None and backend.image_dtype == target.dtype
    if backend:
        binary.pack_convolutions(graph, backend, target.xnor_padding)
        graph.eliminate_dead_code()
        if reads_image:
            binary.fuse_first_layer(graph, backend)
    simplify.pad_binary_inputs(graph, target.xnor_padding)
    if backend and backend.fuses_floats:
        simplify.cascade_pools(graph)
        if not backend.quantizes_image:
            int8.skip_rounding_the_image(graph)
        if backend.merges_layers:
            merge.merge_head_branches(graph)
        fuse_conv.fuse_convolutions(graph, backend)
        fuse_conv.fuse_head_activations(graph, backend.channel_alignment)
    if backend and backend.has_int8:
        int8.quantize_convolutions(graph, backend.byte_alignment)
    elif find_calls(graph, fake_quantize):
        warn_once(
            "int8 layers compute in floats here, which is slower than the float model. Their "
            "kernels need an NVIDIA GPU, or fp32 precision on an x86 CPU with AVX2"
        )
    rounding.unfold_batch_norm(graph)
    binary.hoist_bit_packing(graph)
    graph.eliminate_dead_code()
    binary.fuse_thresholds(graph)
    graph.eliminate_dead_code()
    if backend and backend.fuses_floats:
        if backend.merges_layers:
            merge.merge_siblings(graph, backend)
            graph.eliminate_dead_code()  # An unread slice would keep its buffer from being reused.
        if reads_image:
            merge.merge_first_pool(graph, backend)
        concat.keep_in_buffers(graph, backend.channel_alignment, reads_image)
        chain.chain_convolutions(graph, backend)
    simplify.cast_weights(graph, target.dtype)
    return Program(graph, target, backend)


def trace_float_graph(net: Network, target: Target) -> Graph:
    """Trace `net` at the cfg's input size into a graph of PyTorch calls only, for export."""
    graph = _prepare(net, target, net.output_layers, net.shapes[INPUT][1:])
    simplify.pad_binary_inputs(graph, target.xnor_padding)
    graph.eliminate_dead_code()
    return graph


def _prepare(net: Network, target: Target, outputs: Sequence[int], size: tuple[int, ...]) -> Graph:
    # `infer_shape` raises a clearer error than tracing would if a layer cannot take this size.
    net.infer_shape(max(outputs), Shape(net.settings.channels, *size))
    empty = torch.empty(0, net.settings.channels, *size, dtype=target.dtype, device=target.device)
    graph = trace(net, empty, outputs)
    if target.dtype == torch.float16:
        rounding.record_batch_norm(graph)
    simplify.fold_batch_norm(graph)
    return graph


def _choose_backend(graph: Graph, target: Target) -> Backend | None:
    if not (convolutions := find_calls(graph, convolve)):
        return None
    try:
        return get_backend(target.device, target.dtype)
    except Unavailable as reason:
        if xnor := binary.find_xnor_convolutions(graph):
            warn_once(f"xnor layers compute in floats, which is slower: {reason}")
        for node in xnor or convolutions:
            node.meta["fallback"] = str(reason)
        return None

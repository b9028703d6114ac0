"""Concat fusion in training: the batch norm kernel does the work of routes and shortcuts.

The kernel writes a convolution's output straight into its slice of each route that concatenates it.
The backward kernel reads the gradient from the same slices. If a shortcut comes next, the kernel
adds its residual and applies its ReLU. The largest outputs are recomputed in the backward pass
instead of being saved.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from dusknet.model.layers.base import Layer, Shape
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.route import Route
from dusknet.model.layers.shortcut import Shortcut
from dusknet.ops.batch_norm import batch_norm_into, recompute_in_backward
from dusknet.ops.concat import concat_into

_BYTES_WORTH_RECOMPUTING = 128 << 20


class ConcatSlice(NamedTuple):
    """The channels of a route's output that one of its source layers fills."""

    route: int
    position: int  # The source layer's index in the route's list of sources.
    route_channels: int
    route_start: int = 0
    # If the route takes one channel group of a single source, this is the group's first channel.
    group_start: int | None = None


class Readers(NamedTuple):
    """The ways in which later layers read one layer's output."""

    feeds_only_next: bool
    aliases: set[int]  # The layer itself, and the routes that pass its output on unchanged.
    # For each layer that reads the output: the slice to write to, or None if it cannot be fused.
    slices: list[ConcatSlice | None]
    shortcuts: list[int]  # The shortcuts that add the output as their residual.


def find_readers(layers: Sequence[Layer], shapes: dict[int, Shape]) -> dict[int, Readers]:
    """Map each layer's index to the layers that read its output. This holds for any input size."""
    direct = defaultdict(list)
    for index, layer in enumerate(layers):
        for position, source in enumerate(layer.sources):
            direct[source].append((index, position))
    table: dict[int, Readers] = {}
    for index in reversed(range(len(layers))):
        readers = table[index] = Readers(direct[index] == [(index + 1, 0)], {index}, [], [])
        for reader, position in direct[index]:
            layer = layers[reader]
            if isinstance(layer, Route) and len(layer.sources) == layer.options.groups == 1:
                readers.aliases.update(table[reader].aliases)
                readers.slices.extend(table[reader].slices)
            else:
                readers.slices.append(_find_slice(layer, reader, position, shapes))
            if position == 1 and isinstance(layer, Shortcut) and layer.is_simple_sum:
                readers.shortcuts.append(reader)
    return table


class ConcatFusion:
    """The state of one forward pass with concat fusion.

    `kept` lists the layers whose outputs the caller needs. A convolution that is not in `kept` may
    return its output with the next shortcut's residual already added.
    """

    def __init__(self, layers: list[Layer], table: dict[int, Readers], kept: Sequence[int]) -> None:
        self._layers, self._table, self._kept = layers, table, kept
        self._has_hooks = _has_hooks(layers)
        # These dicts map the index of a route or shortcut that has not run yet to its tensors.
        self._residuals: dict[int, Tensor] = {}
        self._concats: dict[int, Tensor] = {}
        self._written: dict[int, dict[int, Tensor]] = defaultdict(dict)

    def call(self, index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        """Return the layer's output, skipping any work that a batch norm kernel has done for it."""
        if self._has_hooks:
            return layer(*inputs)
        written = self._written.pop(index, {})
        if isinstance(layer, Convolutional) and not layer.options.antialiasing:
            is_large = inputs[0].nbytes >= _BYTES_WORTH_RECOMPUTING
            with recompute_in_backward(inputs[0]) if is_large else nullcontext():
                output = layer(*inputs, writer=partial(self._write_destinations, index))
        elif (concat := self._concats.pop(index, None)) is not None:
            parts = [written.get(position, x) for position, x in enumerate(inputs)]
            can_concat = all(_can_concat(part, concat) for part in parts)
            output = concat_into(concat, parts) if can_concat else layer(*parts)
        else:
            output = written[0] if written else layer(*inputs)

        self._residuals.pop(index, None)
        for shortcut in self._table[index].shortcuts:
            self._residuals[shortcut] = output
        return output

    def _write_destinations(self, index: int, x: Tensor, *norm_args: Any) -> Tensor:
        """Return layer `index`'s batch norm of `x`, and write it where later layers need it."""
        readers, channels = self._table[index], x.shape[1]
        is_kept = not readers.aliases.isdisjoint(self._kept)
        residual = self._residuals.get(index + 1)
        can_add = residual is not None and (residual.shape, residual.dtype) == (x.shape, x.dtype)
        if can_add and readers.feeds_only_next and not is_kept:
            norm_args += (cast(Shortcut, self._layers[index + 1]).options.activation,)
            (total,) = batch_norm_into([(0, _allocate(x, channels))], residual, x, *norm_args)
            self._written[index + 1][0] = total
            return total

        fused = {each: out for each in readers.slices if each and (out := self._locate(each, x))}
        outputs = list(fused.values())
        # The last of `outputs` is returned as the layer's result, so it must have every channel.
        serves_all = 0 < len(outputs) == len(readers.slices) and outputs[-1][1].shape == x.shape
        if is_kept or not serves_all:
            outputs.append((0, _allocate(x, channels)))
        results = batch_norm_into(outputs, None, x, *norm_args)
        for each, result in zip(fused, results, strict=False):
            self._written[each.route][each.position] = result
        return results[-1]

    def _locate(self, target: ConcatSlice, x: Tensor) -> tuple[int, Tensor] | None:
        """Return (index of the first channel to copy, destination), or None if `x` does not fit."""
        if target.group_start is not None:
            return target.group_start, _allocate(x, target.route_channels)
        if target.route not in self._concats:
            self._concats[target.route] = _allocate(x, target.route_channels)
        concat = self._concats[target.route]
        if not _can_concat(x, concat):
            return None
        # `.data` hides this view from autograd, which would refuse writes to the other slices.
        return 0, concat.narrow(1, target.route_start, x.shape[1]).data


def _find_slice(
    reader: Layer, index: int, position: int, shapes: dict[int, Shape]
) -> ConcatSlice | None:
    if not isinstance(reader, Route):
        return None
    channels = shapes[index].channels
    if len(reader.sources) == 1:
        return ConcatSlice(index, 0, channels, group_start=reader.options.group_id * channels)
    start = sum(shapes[source].channels for source in reader.sources[:position])
    return ConcatSlice(index, position, channels, start) if reader.options.groups == 1 else None


def _has_hooks(layers: Sequence[Layer]) -> bool:
    """Whether fusion would skip any module's hook, or would call one with the wrong tensor."""
    modules = (module for layer in layers for module in layer.modules())
    return bool(nn.modules.module._has_any_global_hook()) or any(
        each._forward_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        or (each._forward_pre_hooks and isinstance(each, Route | Shortcut))
        for each in modules
    )


def _allocate(like: Tensor, channels: int) -> Tensor:
    shape, layout = (len(like), channels, *like.shape[2:]), torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _can_concat(a: Tensor, b: Tensor) -> bool:
    return (len(a), a.shape[2:], a.dtype) == (len(b), b.shape[2:], b.dtype)

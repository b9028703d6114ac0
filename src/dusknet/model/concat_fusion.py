"""Concat fusion in training: the batch norm kernel does the work of routes and shortcuts.

The kernel writes a convolution's output straight into its slice of each route that concatenates it.
If a shortcut comes next, the kernel adds its residual and applies its ReLU. Each reader gets its
own alias of the output, so that the backward kernel adds up their gradients and autograd need not.
The largest outputs are recomputed in the backward pass instead of being saved.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from dusknet.model.layers.base import Layer, Shape
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.route import Route
from dusknet.model.layers.shortcut import Shortcut
from dusknet.model.layers.weighted import Normalization
from dusknet.ops.concat import concat_into
from dusknet.ops.convolve import ConvBlock

_BYTES_WORTH_RECOMPUTING = 64 << 20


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
    slices: list[ConcatSlice]  # The routes whose outputs the kernel can write.
    others: list[tuple[int, int]]  # Each other reader, and this layer's position in its sources.
    shortcuts: list[int]  # The shortcuts that add the output as their residual.


def find_readers(layers: Sequence[Layer], shapes: dict[int, Shape]) -> dict[int, Readers]:
    """Map each layer's index to the layers that read its output. This holds for any input size."""
    direct = defaultdict(list)
    for index, layer in enumerate(layers):
        for position, source in enumerate(layer.sources):
            direct[source].append((index, position))
    table: dict[int, Readers] = {}
    for index in reversed(range(len(layers))):
        readers = table[index] = Readers(direct[index] == [(index + 1, 0)], {index}, [], [], [])
        for reader, position in direct[index]:
            layer = layers[reader]
            if isinstance(layer, Route) and len(layer.sources) == layer.options.groups == 1:
                readers.aliases.update(table[reader].aliases)
                readers.slices.extend(table[reader].slices)
                readers.others.extend(table[reader].others)
            elif target := _find_slice(layer, reader, position, shapes):
                readers.slices.append(target)
            else:
                readers.others.append((reader, position))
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
        # These dicts map the index of a layer that has not run yet to its tensors.
        self._inputs: dict[int, dict[int, Tensor]] = defaultdict(dict)
        self._outputs: dict[int, Tensor] = {}
        self._residuals: dict[int, Tensor] = {}
        self._concats: dict[int, Tensor] = {}
        # This maps a large output to what it can be recomputed from.
        self._recompute_from = WeakTensorKeyDictionary()

    def call(self, index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        """Return the layer's output, skipping any work that a batch norm kernel has done for it."""
        if self._has_hooks:
            return layer(*inputs)
        own = self._inputs.pop(index, {})
        inputs = [own.get(position, x) for position, x in enumerate(inputs)]
        concat = self._concats.pop(index, None)
        if index in self._outputs:
            output = self._outputs.pop(index)
        elif isinstance(layer, Convolutional):
            output = layer(*inputs, run_block=partial(self._run_block, index))
        elif concat is not None and all(_fits(x.shape, x.dtype, concat) for x in inputs):
            output = concat_into(concat, inputs)
        else:
            output = layer(*inputs)

        self._residuals.pop(index, None)
        for shortcut in self._table[index].shortcuts:
            self._residuals[shortcut] = self._inputs[shortcut].get(1, output)
        return output

    def _run_block(self, index: int, block: ConvBlock) -> Tensor:
        """Run layer `index`, and write its output wherever later layers need it."""
        from dusknet.ops.conv_block import run_conv_block  # This imports Triton.

        residual = self._find_residual(index, block)
        last = index if residual is None else index + 1  # The last layer whose work the block does.
        if residual is not None:
            activation = cast(Shortcut, self._layers[last]).options.activation
            block = block._replace(residual=residual, sum_activation=activation)

        readers = self._table[last]
        fused = {each: out for each in readers.slices if (out := self._locate(each, block))}
        outputs = list(fused.values())
        # The last of `outputs` is returned as the layer's result, so it must have every channel.
        serves_all = 0 < len(fused) == len(readers.slices) and outputs[-1][1].shape == block.shape
        if readers.others or self._is_kept(last) or not serves_all:
            outputs += [(0, block.allocate(block.shape[1]))] * max(len(readers.others), 1)
        results, normalized = run_conv_block(block, outputs, self._recompute_from.get(block.x))

        for target, result in zip(fused, results, strict=False):
            if target.group_start is None:
                self._inputs[target.route][target.position] = result
            else:
                self._outputs[target.route] = result
        for (reader, position), result in zip(readers.others, results[len(fused) :], strict=False):
            self._inputs[reader][position] = result
        if residual is not None:
            self._outputs[last] = results[-1]
        if (
            normalized
            and results[-1].requires_grad
            and results[-1].nbytes >= _BYTES_WORTH_RECOMPUTING
        ):
            self._recompute_from.update(
                (each, normalized) for each in results if each.shape == block.shape
            )
        return results[-1]

    def _is_kept(self, index: int) -> bool:
        return not self._table[index].aliases.isdisjoint(self._kept)

    def _find_residual(self, index: int, block: ConvBlock) -> Tensor | None:
        """Return the next layer's residual, if that is a shortcut whose work the block can do."""
        residual = self._residuals.get(index + 1)
        if residual is None or self._is_kept(index) or not self._table[index].feeds_only_next:
            return None
        return (
            residual if (residual.shape, residual.dtype) == (block.shape, block.x.dtype) else None
        )

    def _locate(self, target: ConcatSlice, block: ConvBlock) -> tuple[int, Tensor] | None:
        """Return (index of the first channel to copy, destination), or None if it does not fit."""
        if target.group_start is not None:
            return target.group_start, block.allocate(target.route_channels)
        if target.route not in self._concats:
            self._concats[target.route] = block.allocate(target.route_channels)
        concat = self._concats[target.route]
        if not _fits(block.shape, block.x.dtype, concat):
            return None
        return 0, concat.narrow(1, target.route_start, block.shape[1])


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
        or (each._forward_pre_hooks and isinstance(each, Route | Shortcut | Normalization))
        for each in modules
    )


def _fits(shape: Sequence[int], dtype: torch.dtype, concat: Tensor) -> bool:
    return (shape[0], *shape[2:], dtype) == (len(concat), *concat.shape[2:], concat.dtype)

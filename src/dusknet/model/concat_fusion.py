"""Sparing a training pass the copies of its routes and the additions of its shortcuts.

Batch norm's kernel writes a convolution's output wherever routes will want it, or adds the
shortcut that follows. On the way back it reads the gradient from all of those places. The largest
outputs are not kept for the backward pass, which computes them again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dusknet.model.layers.base import Layer, Shape
from dusknet.model.layers.convolutional import Convolutional
from dusknet.model.layers.route import Route
from dusknet.model.layers.shortcut import Shortcut
from dusknet.ops.batch_norm import batch_norm, batch_norm_into, is_fused, recompute_in_backward
from dusknet.ops.concat import concat_into

_CALLER = -1  # reads the layers that are kept
_BYTES_WORTH_RECOMPUTING = 128 << 20


class _Reading(NamedTuple):
    layer: int
    position: int
    """Among that layer's sources."""


class ConcatFusion(TorchFunctionMode):
    """Calls the layers of one pass, in order. Only the `kept` outputs are sure to be their own."""

    def __init__(
        self, layers: Sequence[Layer], shapes: dict[int, Shape], kept: Sequence[int]
    ) -> None:
        super().__init__()
        self._layers, self._shapes, self._current = dict(enumerate(layers)), shapes, 0
        self._is_watched = _has_hooks(layers)
        self._readings = defaultdict(list, {index: [_Reading(_CALLER, 0)] for index in kept})
        for index, layer in enumerate(layers):
            for position, source in enumerate(layer.sources):
                self._readings[source].append(_Reading(index, position))
        # Each of these is keyed by the layer that it awaits.
        self._residuals: dict[int, Tensor] = {}
        self._wholes: dict[int, Tensor] = {}
        self._delivered: dict[int, dict[int, Tensor]] = defaultdict(dict)

    def call(self, index: int, layer: Layer, inputs: list[Tensor]) -> Tensor:
        if self._is_watched:
            return layer(*inputs)
        self._current, delivered = index, self._delivered.pop(index, {})
        if isinstance(layer, Convolutional) and not layer.options.antialiasing:
            large = inputs[0].nbytes >= _BYTES_WORTH_RECOMPUTING
            with recompute_in_backward(inputs[0]) if large else nullcontext(), self:
                output = layer(*inputs)
        elif (whole := self._wholes.pop(index, None)) is not None:
            parts = [delivered.get(position, x) for position, x in enumerate(inputs)]
            output = (
                concat_into(whole, parts) if all(_alike(x, whole) for x in parts) else layer(*parts)
            )
        else:
            output = delivered[0] if delivered else layer(*inputs)

        self._residuals.pop(index, None)
        for reader, position in self._readings[index]:
            if (
                position == 1
                and isinstance(adder := self._layers[reader], Shortcut)
                and adder.plain
            ):
                self._residuals[reader] = output
        return output

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is batch_norm:
            x, *rest, activation, training = arguments
            if is_fused(x, activation, training):
                return self._normalize(x, *rest, activation)
        return function(*arguments, **keywords or {})

    def _normalize(self, x: Tensor, *rest: Any) -> Tensor:
        index, channels = self._current, x.shape[1]
        residual = self._residuals.get(index + 1)
        adds = residual is not None and _alike(residual, x) and residual.shape[1] == channels
        if adds and self._readings[index] == [(index + 1, 0)]:
            (total,) = batch_norm_into([(0, _new(x, channels))], residual, x, *rest)
            self._delivered[index + 1][0] = total
            return total

        readings = list(self._readings_behind_aliases(index))
        places = {reading: place for reading in readings if (place := self._place(reading, x))}
        outputs = list(places.values())
        if not (outputs and len(outputs) == len(readings) and outputs[-1][1].shape == x.shape):
            outputs.append((0, _new(x, channels)))
        written = batch_norm_into(outputs, None, x, *rest)
        for (reader, position), output in zip(places, written, strict=False):
            self._delivered[reader][position] = output
        return written[-1]

    def _readings_behind_aliases(self, index: int) -> Iterator[_Reading]:
        for reading in self._readings[index]:
            layer = self._layers.get(reading.layer)
            if isinstance(layer, Route) and len(layer.sources) == layer.options.groups == 1:
                yield from self._readings_behind_aliases(reading.layer)
            else:
                yield reading

    def _place(self, reading: _Reading, x: Tensor) -> tuple[int, Tensor] | None:
        """The first channel that a route takes of `x`, and where it wants them."""
        route = self._layers.get(reading.layer)
        if not isinstance(route, Route):
            return None
        channels = self._shapes[reading.layer].channels
        if len(route.sources) == 1:
            return route.options.group_id * channels, _new(x, channels)
        if route.options.groups > 1:
            return None
        if reading.layer not in self._wholes:
            self._wholes[reading.layer] = _new(x, channels)
        whole = self._wholes[reading.layer]
        start = sum(self._shapes[source].channels for source in route.sources[: reading.position])
        # As `data` it is no view, so autograd does not mind when its neighbours are written.
        return (0, whole.narrow(1, start, x.shape[1]).data) if _alike(x, whole) else None


def _has_hooks(layers: Sequence[Layer]) -> bool:
    """Any that would see another layer's output, or not be called."""
    modules = (module for layer in layers for module in layer.modules())
    return bool(nn.modules.module._has_any_global_hook()) or any(
        each._forward_hooks
        or each._backward_hooks
        or each._backward_pre_hooks
        or (each._forward_pre_hooks and isinstance(each, Route | Shortcut))
        for each in modules
    )


def _new(like: Tensor, channels: int) -> Tensor:
    shape, layout = (len(like), channels, *like.shape[2:]), torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _alike(a: Tensor, b: Tensor) -> bool:
    """In all but the channels."""
    return (len(a), a.shape[2:], a.dtype) == (len(b), b.shape[2:], b.dtype)

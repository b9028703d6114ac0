"""[route]: concatenates earlier layers' outputs, or one group of channels from each output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dusknet.formats.options import NonNegative, Positive
from dusknet.model.layers.base import BuildContext, Layer, Shape
from dusknet.ops.concat import channel_slice


@dataclass(frozen=True, kw_only=True)
class RouteOptions:
    layers: tuple[int, ...]
    groups: Positive = 1
    group_id: NonNegative = 0


class Route(Layer):
    ignored_options = ("stream", "wait_stream")

    def __init__(self, context: BuildContext) -> None:
        super().__init__(context)
        o = self.options = context.section.read(RouteOptions)
        self.sources = tuple(context.resolve("layers", reference) for reference in o.layers)
        channels = [context.shapes[source].channels for source in self.sources]
        if o.group_id >= o.groups or any(count % o.groups for count in channels):
            cause = f"groups={o.groups} must divide the channels and be above group_id"
            raise context.section.make_error(cause, "groups")

    def forward(self, *inputs: Tensor) -> Tensor:
        if any(x.shape[2:] != inputs[0].shape[2:] for x in inputs):
            sizes = " and ".join(str(Shape(*x.shape[1:])) for x in inputs)
            cause = f"cannot concatenate {sizes}; are the width and height multiples of 32?"
            raise self.section.make_error(cause, "layers")
        parts = [self._take_group(x) for x in inputs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def extra_repr(self) -> str:
        return " ".join(map(str, self.sources))

    def _take_group(self, x: Tensor) -> Tensor:
        size = x.shape[1] // self.options.groups
        return channel_slice(x, self.options.group_id * size, (self.options.group_id + 1) * size)

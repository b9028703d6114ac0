"""Darknet's SGD and Adam, over one flat buffer that holds every trainable parameter."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from dusknet.errors import DusknetError
from dusknet.model.layers.base import Layer
from dusknet.model.network import Network
from dusknet.ops.optim import BLOCK, UpdateArgs, adam, sgd


class Optimizer:
    """Makes the network's parameters views of its buffer.

    Gradients are taken for `leaves`, private aliases of the parameters. Autograd ties a tensor to
    the stream it was last used on, so any graph that a user holds would break a capture otherwise.
    """

    def __init__(self, net: Network) -> None:
        self._settings = net.settings
        rules = _update_rules(net)
        if not rules:
            raise DusknetError("has no layer with weights to train", net.net_section.path)
        self._parameters = list(rules)
        device = self._parameters[0].device
        blocks = [-(-parameter.numel() // BLOCK) for parameter in rules]
        self._rules = torch.tensor(list(rules.values())).repeat_interleave(torch.tensor(blocks), 0)
        self._rules = self._rules.to(device)

        self.weights = torch.zeros(sum(blocks), BLOCK, device=device)
        self.gradients = torch.zeros_like(self.weights)
        self.moments = self.weights.new_zeros((2 if net.settings.adam else 1, *self.weights.shape))
        self.steps_taken = self.weights.new_zeros(())
        self.rate = self.weights.new_zeros(())

        self.leaves: dict[nn.Parameter, Tensor] = {}
        self._starts = dict(zip(rules, accumulate(blocks, initial=0), strict=False))
        for parameter, start in self._starts.items():
            leaf = self.leaves[parameter] = _view(self.weights, start, parameter.shape).detach()
            leaf.requires_grad_().grad = _view(self.gradients, start, parameter.shape)
        self.adopt_parameters()

    def first_blocks(self, net: Network) -> dict[Layer, int]:
        """Where the parameters begin that each layer is the first to train."""
        starts, unclaimed = {}, dict(self._starts)
        for layer in net.layers[len(net.frozen) :]:
            if own := [unclaimed.pop(each) for each in layer.parameters() if each in unclaimed]:
                starts[layer] = min(own)
        return starts

    def moments_by_parameter(self) -> list[Tensor]:
        starts = self._starts.items()
        return [_view(each, start, p.shape) for each in self.moments for p, start in starts]

    def holds_parameters(self) -> bool:
        """False once `to`, or another optimiser, has moved them elsewhere."""
        return self._parameters[0].data_ptr() == self.weights.data_ptr()

    def adopt_parameters(self) -> None:
        for parameter, leaf in self.leaves.items():
            parameter.data = leaf.detach().copy_(parameter.detach())

    def step(self, gradient_scale: Tensor) -> None:
        """`gradient_scale` turns the accumulated gradients into their mean over the batch."""
        s = self._settings
        step = UpdateArgs(self.weights, self.gradients, self._rules, self.rate, gradient_scale)
        if s.adam:  # Darknet's epsilon stands beside the summed gradient
            adam(step, self.moments, self.steps_taken, (s.B1, s.B2), s.eps / s.batch)
        else:
            sgd(step, self.moments[0], s.momentum)


def _update_rules(net: Network) -> dict[nn.Parameter, tuple[float, float]]:
    """Each trainable parameter's multiple of the rate, and its decay."""
    rules: dict[nn.Parameter, tuple[float, float]] = {}
    for layer in net.layers[len(net.frozen) :]:
        decayed = set(layer.decayed())
        for parameter in layer.parameters():
            if parameter.requires_grad:
                decay = net.settings.decay if net.settings.adam or parameter in decayed else 0.0
                rules.setdefault(parameter, (layer.common.learning_rate, decay))
    return rules


def _view(buffer: Tensor, first_block: int, shape: torch.Size) -> Tensor:
    values = buffer[first_block:].view(-1)[: shape.numel()]
    if len(shape) != 4:
        return values.view(shape)
    filters, channels, height, width = shape
    return values.view(filters, height, width, channels).permute(0, 3, 1, 2)  # channels-last

"""Darknet's SGD and Adam, over one flat buffer that holds every trainable parameter."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from dusknet.errors import DusknetError
from dusknet.network import Network
from dusknet.ops.update import BLOCK, Step, adam, sgd


class Optimizer:
    """Makes the network's parameters, and their gradients, views of its buffers."""

    def __init__(self, net: Network) -> None:
        self._settings = net.settings
        rules = _update_rules(net)
        if not rules:
            raise DusknetError("has no layer with weights to train", net.net_section.path)
        self._parameters = list(rules)
        device = self._parameters[0].device
        blocks = [-(-parameter.numel() // BLOCK) for parameter in rules]
        self._starts = [BLOCK * start for start in accumulate(blocks[:-1], initial=0)]
        self._rules = torch.tensor(list(rules.values())).repeat_interleave(torch.tensor(blocks), 0)
        self._rules = self._rules.to(device)

        self.weights = torch.zeros(sum(blocks), BLOCK, device=device)
        self.gradients = torch.zeros_like(self.weights)
        self.moments = self.weights.new_zeros((2 if net.settings.adam else 1, *self.weights.shape))
        self.steps_taken = self.weights.new_zeros(())
        self.rate = self.weights.new_zeros(())
        self._adopt_parameters()

    def reclaim_parameters(self) -> None:
        """Take the parameters back if `zero_grad`, `to` or another optimiser has moved them."""
        first = self._parameters[0]
        if first.data_ptr() != self.weights.data_ptr() or first.grad is None:
            self._adopt_parameters()

    def step(self, gradient_scale: Tensor) -> None:
        """`gradient_scale` turns the accumulated gradients into their mean over the batch."""
        s = self._settings
        step = Step(self.weights, self.gradients, self._rules, self.rate, gradient_scale)
        if s.adam:  # Darknet's epsilon stands beside the summed gradient
            adam(step, self.moments, self.steps_taken, (s.B1, s.B2), s.eps / s.batch)
        else:
            sgd(step, self.moments[0], s.momentum)

    def _adopt_parameters(self) -> None:
        for parameter, start in zip(self._parameters, self._starts, strict=True):
            parameter.data = _view(self.weights, start, parameter.shape).copy_(parameter.detach())
            parameter.grad = _view(self.gradients, start, parameter.shape)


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


def _view(buffer: Tensor, start: int, shape: torch.Size) -> Tensor:
    values = buffer.view(-1)[start : start + shape.numel()]
    if len(shape) != 4:
        return values.view(shape)
    filters, channels, height, width = shape
    return values.view(filters, height, width, channels).permute(0, 3, 1, 2)  # channels-last

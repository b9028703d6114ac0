"""SGD, Adam and AdamW over one flat buffer of parameters, with loss scaling and clipping."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from dusknet.errors import DusknetError
from dusknet.model.layers.base import Layer
from dusknet.model.network import Network
from dusknet.ops.optim import BLOCK, ClipRules, UpdateArgs, adam, scale_and_clip, sgd

_CLIP_RULES = ClipRules(spike=10, warm_up_steps=10, growth_interval=200, max_loss_scale=256)


class Optimizer:
    """Updates a network's parameters, which it turns into views of one flat buffer.

    The buffer is 2-D. Each of its rows is called a block, and each parameter starts a new block.

    Gradients are computed for `leaves`, which share the parameters' memory. Autograd ties a tensor
    to the CUDA stream it last ran on, so using the parameters themselves would break CUDA graph
    capture whenever the user still holds an autograd graph of them.
    """

    def __init__(self, net: Network) -> None:
        self._settings = net.settings
        rules = _collect_update_rules(net)
        if not rules:
            raise DusknetError("has no layer with weights to train", net.net_section.path)
        self._parameters = list(rules)
        device = self._parameters[0].device
        blocks = [-(-parameter.numel() // BLOCK) for parameter in rules]
        self._rules = torch.tensor(list(rules.values())).repeat_interleave(torch.tensor(blocks), 0)
        self._rules = self._rules.to(device)

        self.weights = torch.zeros(sum(blocks), BLOCK, device=device)
        self.gradients = torch.zeros_like(self.weights)
        moments = 2 if net.settings.adam or net.settings.adamw else 1
        self.moments = self.weights.new_zeros((moments, *self.weights.shape))
        self.steps_taken = self.weights.new_zeros(())
        self.rate = self.weights.new_zeros(())

        self.leaves: dict[nn.Parameter, Tensor] = {}
        self._starts = dict(zip(rules, accumulate(blocks, initial=0), strict=False))
        for parameter, start in self._starts.items():
            leaf = self.leaves[parameter] = _view(self.weights, start, parameter.shape).detach()
            leaf.requires_grad_().grad = _view(self.gradients, start, parameter.shape)
        self.adopt_parameters()

    def find_first_blocks(self, net: Network) -> dict[Layer, int]:
        """Map each layer to its first block's index. A shared weight belongs to its first layer."""
        starts, remaining = {}, dict(self._starts)
        for layer in net.layers[len(net.frozen) :]:
            if own := [remaining.pop(each) for each in layer.parameters() if each in remaining]:
                starts[layer] = min(own)
        return starts

    def split_moments(self) -> list[Tensor]:
        starts = self._starts.items()
        return [_view(each, start, p.shape) for each in self.moments for p, start in starts]

    def holds_parameters(self) -> bool:
        """Return False if `net.to` or another optimiser has moved the parameters elsewhere."""
        return self._parameters[0].data_ptr() == self.weights.data_ptr()

    def adopt_parameters(self) -> None:
        for parameter, leaf in self.leaves.items():
            parameter.data = leaf.detach().copy_(parameter.detach())

    def step(self, gradient_scale: Tensor) -> None:
        """Update the weights. The summed gradients times `gradient_scale` give the batch's mean."""
        s = self._settings
        args = UpdateArgs(self.weights, self.gradients, self._rules, self.rate, gradient_scale)
        if s.adamw:
            adam(args, self.moments, self.steps_taken, (s.B1, s.B2), s.eps, decoupled=True)
        elif s.adam:  # Darknet's `eps` assumes summed gradients. Ours are a mean, so scale it too.
            adam(args, self.moments, self.steps_taken, (s.B1, s.B2), s.eps / s.batch)
        else:
            sgd(args, self.moments[0], s.momentum)


class GradScaler:
    """Skips steps with non-finite gradients, clips gradient spikes, and scales the loss for fp16.

    The IoU losses' gradients grow with exp(output), so one wild box can outweigh a whole batch and
    cause NaNs. To prevent that, the gradient's norm is clipped at ten times its recent level.
    It is also clipped at `max_norm`, unless that is 0.
    """

    def __init__(self, device: torch.device, scales_loss: bool, max_norm: float = 0.0) -> None:
        self._scales_loss, self._rules = scales_loss, _CLIP_RULES._replace(max_norm=max_norm)
        # The loss is summed over the batch, not averaged, so a loss scale of 1 is a good start.
        self.state = torch.tensor([1.0, 0, 0, 0, 0], device=device)
        self.loss_scale, *_, self.skipped_in_a_row = self.state

    def compute_scale(self, gradients: Tensor) -> Tensor:
        """Return the factor that unscales and clips the gradients, or zero to skip the step."""
        norm = torch.linalg.vector_norm(gradients)
        return scale_and_clip(norm, self.state, self._scales_loss, self._rules)


def _collect_update_rules(net: Network) -> dict[nn.Parameter, tuple[float, float]]:
    """Return each trainable parameter's learning-rate multiplier and weight decay."""
    rules: dict[nn.Parameter, tuple[float, float]] = {}
    for layer in net.layers[len(net.frozen) :]:
        decayed = set(layer.list_decayed())
        for parameter in layer.parameters():
            if parameter.requires_grad:
                decay = net.settings.decay if net.settings.adam or parameter in decayed else 0.0
                rules.setdefault(parameter, (layer.common.learning_rate, decay))
    return rules


def _view(buffer: Tensor, first_block: int, shape: torch.Size) -> Tensor:
    values = buffer[first_block:].view(-1)[: shape.numel()]
    if len(shape) != 4:
        return values.view(shape)
    filters, channels, height, width = shape  # Convolution weights are stored channels-last.
    return values.view(filters, height, width, channels).permute(0, 3, 1, 2)

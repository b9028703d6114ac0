"""What each process learns from its own share alone: rolling statistics and recurrent state."""

import torch
from torch import Tensor

from dusknet.layers.weighted import Normalization
from dusknet.training.trainer import Trainer


class BufferSync:
    def __init__(self, trainer: Trainer) -> None:
        self._group = trainer.process_group
        self._statistics = [
            tensor
            for net in (each.net for each in trainer.members)
            for layer in net.layers[len(net.frozen) :]
            for module in layer.modules()
            if isinstance(module, Normalization)
            for tensor in (module.mean, module.variance)
        ]
        self.streams = _state_of_all_streams(trainer)

    def sync_buffers(self) -> None:
        """Make the processes agree."""
        if not self._group.is_connected:
            return
        for part in self.streams:
            part.copy_(self._group.concatenate(part[self._group.shard.of(len(part))]))
        if self._statistics:
            means = self._group.mean(torch.cat(self._statistics))
            torch._foreach_copy_(self._statistics, means.split([*map(len, self._statistics)]))


def _state_of_all_streams(trainer: Trainer) -> list[Tensor]:
    """The layers are left with views of this process's rows."""
    net, s = trainer.net, trainer.net.settings
    remembering = [layer for layer in net.recurrent if layer.remembers]
    if not remembering:
        return []
    with torch.no_grad():  # a pass makes the layers set up their state
        shape = s.batch // s.subdivisions, s.channels, s.height, s.width
        net.eval()(torch.zeros(shape, dtype=trainer.dtype, device=trainer.device))
    whole = [part.zero_() for layer in remembering for part in layer._memory]
    for layer in remembering:
        layer._memory = tuple(
            part[trainer.process_group.shard.of(len(part))] for part in layer._memory
        )
    return whole

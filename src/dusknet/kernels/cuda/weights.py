"""Float weights on the device, in whichever layout a kernel wants."""

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dusknet.kernels.specs import ConvSpec

_in_use: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def laid_out(
    filters: ConvSpec, device: torch.device, layout: Callable[..., Tensor], *options: Hashable
) -> Tensor:
    """`layout(weights times gain, *options)`. Plans for different batch sizes share the result."""
    key = filters, device, layout, options
    if (found := _in_use.get(key)) is None:
        weight, gain = (torch.from_numpy(x).to(device) for x in (filters.weight, filters.scale))
        found = _in_use[key] = layout(weight * gain[:, None, None, None], *options)
    return found

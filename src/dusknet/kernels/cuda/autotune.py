"""Choosing among kernels by timing them, once for each kind of GPU."""

from collections.abc import Callable, Mapping, Sequence

import torch

from dusknet.devices import time_on_device
from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import nvrtc
from dusknet.kernels.cuda.cache import cached
from dusknet.log import info_once

_RUNS = 3
_winners: dict[str, str] = {}  # for when the disk keeps nothing


def choose_fastest(
    problem: object,
    names: Sequence[str],
    launches: Callable[[], Mapping[str, Launch]],
    device: torch.device,
) -> str:
    """One of the `names`. The `repr` of `problem` tells it from all that differ in speed."""
    if len(names) == 1:
        return names[0]

    def race() -> bytes:
        info_once("timing the GPU kernels on this network's layers, to keep the fastest")
        seconds = {name: time_on_device(x.run, device, _RUNS) for name, x in launches().items()}
        return min(seconds, key=seconds.__getitem__).encode()

    machine = torch.cuda.get_device_name(device), torch.__version__, nvrtc.version()
    key = repr((machine, problem, names))
    if key not in _winners:
        _winners[key] = cached(key, ".choice", race).decode()
    return _winners[key]

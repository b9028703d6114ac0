"""Autotuning: timing candidate kernels once for each GPU model, and caching the fastest."""

from collections.abc import Callable, Mapping, Sequence

import torch

from dusknet.devices import time_on_device
from dusknet.kernels.buffers import Launch
from dusknet.kernels.cuda import nvrtc
from dusknet.kernels.cuda.cache import load_or_compute
from dusknet.log import info_once

_RUNS = 3
_choices: dict[str, str] = {}  # Kept in memory too, in case the disk cache is not writable.


def choose_fastest(
    problem: object,
    names: Sequence[str],
    bind_candidates: Callable[[], Mapping[str, Launch]],
    device: torch.device,
) -> str:
    """Return the fastest candidate's name. `repr(problem)` must hold all that affects speed."""
    if len(names) == 1:
        return names[0]

    def time_candidates() -> bytes:
        info_once("timing the GPU kernels on this network's layers, to keep the fastest")
        launches = bind_candidates()
        return min(launches, key=lambda x: time_on_device(launches[x].run, device, _RUNS)).encode()

    machine = torch.cuda.get_device_name(device), torch.__version__, nvrtc.hash_sources()
    key = repr((machine, problem, names))
    if key not in _choices:
        _choices[key] = load_or_compute(key, ".choice", time_candidates).decode()
    return _choices[key]

"""Timing work on a device."""

import warnings
from collections.abc import Callable
from statistics import median
from time import perf_counter

import torch

from dusknet.devices import capture_graph, use_device

_WARM_UP = 3
_IN_ONE_GRAPH = 20


def time_on_host(work: Callable[[], object], device: torch.device, runs: int) -> float:
    """As the host sees it: from the call until the device has finished."""
    synchronize = torch.get_device_module(device.type).synchronize
    seconds = []
    with use_device(device):  # `synchronize` waits for the current device.
        for _ in range(_WARM_UP + runs):
            start = perf_counter()
            work()
            synchronize()
            seconds.append(perf_counter() - start)
    return median(seconds[_WARM_UP:])


def time_on_device(work: Callable[[], object], device: torch.device, runs: int) -> float:
    """On a GPU, without the host's share: the work is repeated inside a CUDA graph."""
    if device.type != "cuda":
        return time_on_host(work, device, runs)
    with use_device(device):  # The capture and the events use the current device.
        return _time_in_graph(work, runs)


def _time_in_graph(work: Callable[[], object], runs: int) -> float:
    def repeat() -> None:
        for _ in range(_IN_ONE_GRAPH):
            work()

    work()
    with warnings.catch_warnings(action="ignore"):  # of an empty graph, where the work is a view
        graph, _ = capture_graph(repeat)
    seconds = []
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(runs):
        graph.replay()  # keeps the device busy while the host queues the rest
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1000 / _IN_ONE_GRAPH)
    return median(seconds)

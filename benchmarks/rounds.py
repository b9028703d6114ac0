"""Timing rivals in turns, so that a machine's slow spells fall on all alike."""

from collections.abc import Callable, Sequence
from statistics import median
from time import sleep

import torch

from benchmarks.peers import Work

Timer = Callable[[Work, torch.device, int], float]

_ROUNDS, _RUNS = 7, 9
_THREADS_SETTLE = 0.05  # seconds for which an idle thread pool may keep spinning


def in_turns(timer: Timer, rivals: Sequence[Work], device: torch.device) -> list[float]:
    """Each one's median seconds."""

    def turn(work: Work) -> float:
        if device.type == "cpu":
            sleep(_THREADS_SETTLE)
        return timer(work, device, _RUNS)

    rounds = [[turn(work) for work in rivals] for _ in range(_ROUNDS)]
    return [median(turns) for turns in zip(*rounds, strict=True)]

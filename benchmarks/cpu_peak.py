"""The CPU's peak rate of fp32 arithmetic, from a loop of multiply-adds in registers."""

from functools import cache
from timeit import repeat
from typing import NamedTuple

import torch

from dusknet.kernels.cpu.codegen import FLOATS, WIDTH, Code, Variable, specialize
from dusknet.kernels.cpu.threads import Calls

_SUMS = 12  # This many independent sums keep two multiply-add units busy.
_STEPS, _RUNS = 1_000_000, 200


class _Job(NamedTuple):
    steps: int


@cache
def measure_cpu_peak() -> float:
    """Return operations a second: one thread's best run times the threads, so an upper bound."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds = min(
        repeat(Calls.of(specialize(emit, _SUMS), _Job(_STEPS), 1), number=1, repeat=_RUNS)
    )
    torch.set_num_threads(threads)
    return threads * 2 * WIDTH * _SUMS * _STEPS / seconds


def emit(code: Code, count: int) -> None:
    half = code.convert(0.5, FLOATS)
    sums = [Variable(code.convert(2 + i, FLOATS)) for i in range(count)]
    for _ in code.loop(0, code.read_job(_Job).steps):
        for total in sums:
            total.value = total.value * half + half
    for i, total in enumerate(sums):
        code.store(code.scratch, i * WIDTH, total.value)

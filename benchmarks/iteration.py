"""Time whole training iterations on a GPU: loading, augmentation, loss and update."""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import torch

from dusknet.api.train import train_with_callback
from dusknet.tasks.base import TrainOptions
from dusknet.training.callbacks.base import Callback
from dusknet.training.history import IterationStats

_WARM_UP = 30
_PROFILED = 10
_GIB = 2**30


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--iterations", type=int, default=300)
    parser.add_argument("--cache-mb", type=int)
    parser.add_argument("--precision")
    parser.add_argument("--profile", action="store_true", help="list the kernels by time")


class _StopTraining(Exception):
    pass


class _Callback(Callback):
    def __init__(self, call: Callable[[IterationStats], None]) -> None:
        self._call = call

    def on_iteration(self, stats: IterationStats) -> None:
        self._call(stats)


def measure(
    data: Path,
    cfg: Path,
    iterations: int,
    cache_mb: int | None,
    precision: str | None,
    profile: bool,
) -> None:
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])

    def on_iteration(number: int) -> None:
        if number == _WARM_UP + iterations and profile:
            torch.cuda.synchronize()
            profiler.start()

    options = TrainOptions(device="cuda", seed=0, cache_mb=cache_mb, precision=precision)
    total = iterations + _PROFILED if profile else iterations
    seconds = time_iterations(data, cfg, total, options, on_iteration)
    if len(seconds) < total:
        raise SystemExit("the cfg's max_batches is too few for so many --iterations")
    _report([1000 * each for each in seconds[:iterations]])
    if profile:
        torch.cuda.synchronize()
        profiler.stop()
        _list_kernels(profiler)


def time_iterations(
    data: Path,
    cfg: Path,
    most: int,
    options: TrainOptions,
    on_iteration: Callable[[int], None] = lambda _: None,
) -> list[float]:
    """Run the real loop, checkpoints included, and return each iteration's time after warm-up."""
    seconds: list[float] = []

    def record(stats: IterationStats) -> None:
        if stats.iteration > _WARM_UP:
            seconds.append(stats.seconds)
        on_iteration(stats.iteration)
        if len(seconds) == most:
            raise _StopTraining

    data, cfg = data.resolve(), cfg.resolve()
    with TemporaryDirectory() as folder, chdir(folder), suppress(_StopTraining):
        train_with_callback(data, cfg, None, options, False, _Callback(record))
    return seconds


def _report(milliseconds: list[float]) -> None:
    print(f"iteration: mean {mean(milliseconds):.2f} ms, median {median(milliseconds):.2f} ms")
    hundreds = (milliseconds[start : start + 100] for start in range(0, len(milliseconds), 100))
    print("mean of each hundred:", *(f"{mean(each):.2f}" for each in hundreds))
    slowest = sorted(enumerate(milliseconds, _WARM_UP + 1), key=lambda each: -each[1])[:8]
    print("slowest:", ", ".join(f"{number}: {taken:.1f} ms" for number, taken in slowest))
    free, total = torch.cuda.mem_get_info()
    context, peak = total - free - torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    print(f"peak GPU memory: {(peak + context) / _GIB:.2f} GiB, {context / _GIB:.2f} of it CUDA's")


def _list_kernels(profiler: torch.profiler.profile) -> None:
    microseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for event in profiler.key_averages():
        if event.device_type.name == "CUDA":
            microseconds[event.key] += event.device_time_total
            launches[event.key] += event.count
    print(f"{microseconds.total() / _PROFILED:8.0f} us {launches.total() // _PROFILED:5}x in all")
    for name, total in microseconds.most_common(45):
        short = name.replace("at::native::", "").replace("(anonymous namespace)::", "")[:130]
        print(f"{total / _PROFILED:8.0f} us {launches[name] // _PROFILED:5}x {short}")

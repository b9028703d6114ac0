"""Training from a project's files."""

from pathlib import Path

from dusknet.console.watchers import choose_watcher
from dusknet.devices import DeviceLike
from dusknet.errors import StrPath
from dusknet.tasks.detector.training import TrainOptions, train_detector
from dusknet.training.loop import Watcher


def train(
    data: StrPath,
    cfg: StrPath,
    weights: StrPath | None = None,
    *,
    map: bool = False,
    clear: bool = False,
    seed: int | None = None,
    cache_mb: int | None = None,
    device: DeviceLike = None,
    precision: str | None = None,
    dialect: str | None = None,
    quiet: bool = False,
) -> Path:
    """Do what `dusknet detector train` does, and return the path of the final weights.

    Args:
        weights: Where to start from. They may cover only the first layers.
        map: Score the `valid` images as training goes, and keep the best weights.
        clear: Count iterations from 0, whatever the weights have seen.
        seed: Fixes the initial weights and every batch.
        cache_mb: Memory for decoded images; half of what is free by default.
        quiet: Print no progress. Warnings still go to the `dusknet` logger.
    """
    options = TrainOptions(
        map=map,
        clear=clear,
        seed=seed,
        cache_mb=cache_mb,
        device=device,
        precision=precision,
        dialect=dialect,
    )
    return train_detector(data, cfg, weights, options, Watcher() if quiet else choose_watcher())

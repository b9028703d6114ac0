"""Training from a project's files."""

import random
from pathlib import Path

from dusknet.devices import DeviceLike
from dusknet.errors import StrPath
from dusknet.formats.cfg import read_cfg
from dusknet.layers import LAYERS
from dusknet.layers.head import Head
from dusknet.tasks.classifier.training import ClassifierTrainOptions, train_classifier
from dusknet.tasks.detector.training import DetectorTrainOptions, train_detector
from dusknet.tasks.starting import TrainOptions
from dusknet.training.run import Callback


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
    tensorboard: bool = False,
    quiet: bool = False,
) -> Path:
    """Do what `detector train` or `classifier train` does, and return the final weights' path.

    Args:
        weights: Where to start from. They may cover only the first layers. With their .state
            file beside them, the run goes on exactly.
        map: Score the `valid` images as training goes, and keep the best weights.
        clear: Count iterations from 0, whatever the weights have seen.
        seed: Fixes the initial weights and every batch.
        cache_mb: Memory for decoded images; half of what is free by default.
        tensorboard: Log for TensorBoard too, in the backup folder.
        quiet: Print no progress. Warnings still go to the `dusknet` logger.
    """
    options = TrainOptions(
        clear=clear,
        seed=seed,
        cache_mb=cache_mb,
        device=device,
        precision=precision,
        dialect=dialect,
        tensorboard=tensorboard,
    )
    return train_with_callback(
        data, cfg, weights, options, map, Callback() if quiet else _make_watcher()
    )


def _make_watcher() -> Callback:
    state = random.getstate()
    from dusknet.console.watchers import choose_progress

    random.setstate(state)  # importing rich draws a number from the caller's generator
    return choose_progress()


def train_with_callback(
    data: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    run: TrainOptions,
    scored: bool,
    callback: Callback,
) -> Path:
    if any(issubclass(LAYERS.get(section.name, object), Head) for section in read_cfg(cfg)):
        return train_detector(
            data, cfg, weights, DetectorTrainOptions(map=scored, **vars(run)), callback
        )
    return train_classifier(
        data, cfg, weights, ClassifierTrainOptions(topk=scored, **vars(run)), callback
    )

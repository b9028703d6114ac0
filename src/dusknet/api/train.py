"""Training, either from a project's files or step by step in the caller's own loop."""

import random
from pathlib import Path

from numpy.typing import ArrayLike
from torch import Tensor

from dusknet.devices import DeviceLike
from dusknet.errors import StrPath
from dusknet.formats.cfg import read_cfg
from dusknet.model.layers import LAYERS
from dusknet.model.layers.head import Head
from dusknet.model.network import Network
from dusknet.tasks.base import TrainOptions
from dusknet.tasks.classifier import ClassifierTrainOptions, train_classifier
from dusknet.tasks.detector import DetectorTrainOptions, train_detector
from dusknet.training import trainer
from dusknet.training.callbacks.base import Callback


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
        weights: The weights to start from, which may cover only the first layers. If their .state
            file lies beside them, the run is resumed exactly.
        map: Validate on the `valid` images during training, and keep the best weights.
        clear: Count iterations from 0, ignoring the training progress stored in the weights.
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
    callback = Callback() if quiet else _make_progress()
    return train_with_callback(data, cfg, weights, options, map, callback)


def train_with_callback(
    data: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: TrainOptions,
    validate: bool,
    callback: Callback,
) -> Path:
    """Train a detector if the cfg has a detection layer, and otherwise a classifier."""
    if any(issubclass(LAYERS.get(section.name, object), Head) for section in read_cfg(cfg)):
        for_detector = DetectorTrainOptions(map=validate, **vars(options))
        return train_detector(data, cfg, weights, for_detector, callback)
    for_classifier = ClassifierTrainOptions(topk=validate, **vars(options))
    return train_classifier(data, cfg, weights, for_classifier, callback)


def _make_progress() -> Callback:
    state = random.getstate()  # Importing rich advances the global RNG, so restore it after.
    from dusknet.training.callbacks.progress import choose_progress

    random.setstate(state)
    return choose_progress()


class Trainer:
    """Trains a network with the settings in its cfg, on the device that the network is on.

    Weights, batch-norm statistics and losses are fp32. `precision` applies to the activations:
    it is "fp16" by default on a GPU and "fp32" on a CPU.

    It keeps no moving average, so `ema_decay` and `ema_alpha` have no effect on it.
    """

    def __init__(self, net: Network, *, precision: str | None = None) -> None:
        self._trainer = trainer.Trainer(net, precision=precision)

    @property
    def iteration(self) -> int:
        """The number of iterations done, computed from the images that the network has seen."""
        return self._trainer.iteration

    @property
    def rate(self) -> float:
        """The learning rate of the latest iteration."""
        return self._trainer.rate

    def step(self, images: Tensor | ArrayLike, truth: Tensor | ArrayLike) -> Tensor:
        """Train on one batch, split into the cfg's `subdivisions`, and update the weights once.

        `images` is (N, C, H, W) from 0 to 1. A detector's `truth` is (N, boxes, 5): centre x,
        centre y, width and height as fractions of the image, and class. A row whose x is 0 ends
        an image's boxes. For other networks, `truth` has the shape of the output.

        Returns the loss per image as a tensor on the device, without waiting for the device.
        """
        return self._trainer.step(images, truth)

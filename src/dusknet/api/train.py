"""Training, either from a project's files or step by step in the caller's own loop."""

import random
from pathlib import Path

from numpy.typing import ArrayLike
from torch import Tensor

from dusknet.api.train_dataset import train_on_dataset
from dusknet.devices import DeviceLike
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import read_cfg
from dusknet.formats.model_file import is_model_file
from dusknet.model.layers import LAYERS
from dusknet.model.layers.head import Head
from dusknet.model.network import Network
from dusknet.project.recipe import RecipeOptions
from dusknet.tasks.base import TrainOptions, make_trainer
from dusknet.tasks.classifier import ClassifierTrainOptions, train_classifier
from dusknet.tasks.detector import DetectorTrainOptions, train_detector
from dusknet.training.callbacks.base import Callback


def train(
    data: StrPath,
    cfg: StrPath | None = None,
    weights: StrPath | None = None,
    *,
    model: StrPath | None = None,
    teacher: StrPath | None = None,
    unlabelled: StrPath | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    size: int | None = None,
    out: StrPath | None = None,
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
    """Train a detector or a classifier.

    Without a cfg, do what `dusknet train` does with a folder of labelled images, a .data file or a
    data.yaml, and return the model file's path. With a cfg, do what `detector train` or
    `classifier train` does with a .data file, and return the final weights' path.

    Args without a cfg:
        model: "nano", "small", "large", "binary", "timm/NAME", a cfg, or a model file to fine-tune.
        teacher: A model file that was trained on the same classes, for the model to imitate.
        unlabelled: A folder, glob or list of more images, which the teacher labels.
        epochs: The length of the run. Give this or `minutes`, or neither.
        minutes: Fit the whole schedule into this time.
        size: The input's width and height, a multiple of 32.
        out: The folder to write to; runs/NAME by default. An unfinished run in it is resumed.

    Args with a cfg:
        weights: The weights to start from, which may cover only the first layers. If their .state
            file lies beside them, the run is resumed exactly.
        map: Validate on the `valid` images during training, and keep the best weights.
        clear: Count iterations from 0, ignoring the training progress stored in the weights.

    Args:
        seed: Fixes the initial weights and every batch.
        cache_mb: Memory for decoded images; half of what is free by default.
        tensorboard: Log for TensorBoard too, beside the checkpoints.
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
    callback = Callback() if quiet else _make_progress(brief=cfg is None)
    if cfg is not None:
        _refuse("with a cfg", model=model, epochs=epochs, minutes=minutes, size=size, out=out)
        _refuse("with a cfg", teacher=teacher, unlabelled=unlabelled)
        if is_model_file(cfg):
            raise DusknetError("is a model file, so pass it as `model=` to fine-tune it", cfg)
        return train_with_callback(data, cfg, weights, options, map, callback)
    _refuse("without a cfg", weights=weights, clear=clear, dialect=dialect)
    model, teacher, unlabelled = (x if x is None else str(x) for x in (model, teacher, unlabelled))
    wanted = RecipeOptions(
        model=model,
        epochs=epochs,
        minutes=minutes,
        size=size,
        teacher=teacher,
        unlabelled=unlabelled,
    )
    return train_on_dataset(data, out, wanted, options, callback)


def _refuse(case: str, **arguments: object) -> None:
    for name in filter(arguments.get, arguments):
        raise DusknetError(f"`train` takes no `{name}` {case}")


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


def _make_progress(brief: bool) -> Callback:
    state = random.getstate()  # Importing rich advances the global RNG, so restore it after.
    from dusknet.training.callbacks.progress import choose_progress

    random.setstate(state)
    return choose_progress(brief)


class Trainer:
    """Trains a network with the settings in its cfg, on the device that the network is on.

    Weights, batch-norm statistics and losses are fp32. `precision` applies to the activations:
    it is "fp16" by default on a GPU and "fp32" on a CPU.

    It keeps no moving average, so `ema_decay` and `ema_alpha` have no effect on it.
    """

    def __init__(self, net: Network, *, precision: str | None = None) -> None:
        self._trainer = make_trainer(net, precision)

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

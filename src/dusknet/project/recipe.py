"""Choosing the network, input size, batch and schedule for a data set and a machine."""

import math
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError
from dusknet.formats.cfg import CfgText, parse_cfg
from dusknet.formats.images import inspect_image
from dusknet.formats.weights import Weights
from dusknet.model.network import Network
from dusknet.project import adapt_cfg
from dusknet.project.dataset import Dataset, Task
from dusknet.project.float_twin import BINARY_PRESET
from dusknet.project.presets import has_pretrained_backbone
from dusknet.project.template import Template, adapt_template

_CPU_MINUTES, _CPU_BATCH = 10, 8
# A time limit may stretch the default schedule this many times. Longer runs only overfit.
_MAX_STRETCH = 10
_STRIDE = 32
_SAMPLED_IMAGES = 200
_MIN_SIDE, _MIN_CLASSIFIER_SIDE = 128, 160
_WANTED_BOX_PIXELS = 24  # The input grows until the median box has sides of this length.
_MAX_GROWTH = 1.5  # The input is at most this many times the preset's size, or the photos' size.
_SHAPE_QUANTILE = 0.9  # The input is wide enough for this fraction of the photos, and high enough.
_MIN_CPU_ITERATIONS = 800  # On a CPU, the input is made small enough for about this many.
_PIXELS_PER_CORE_SECOND = 700_000  # One core trains `small` on this many pixels a second.
_MIN_CPU_SCALE = 0.4
_MAX_FROZEN_STRIDE = 4
# A CPU that is short of time freezes more of `nano`, which gives it a third more iterations.
_SHORT_RUN_FROZEN_STRIDE = 16
_BINARY_SCALE = 0.8  # `binary` is chosen for speed, so its input stays this fraction of `small`'s.


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """What the user asked for. Whatever is None is chosen for the data and the machine."""

    model: str | None = None
    epochs: int | None = None
    minutes: float | None = None
    size: int | None = None
    teacher: str | None = None
    unlabelled: str | None = None

    def __post_init__(self) -> None:
        for name in "epochs", "minutes", "size":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise DusknetError(f"{name} must be above 0, not {value}")
        if self.epochs and self.minutes:
            raise DusknetError("give either epochs or minutes, because each sets the run's length")
        if self.size and self.size % _STRIDE:
            raise DusknetError(f"size must be a multiple of {_STRIDE}, not {self.size}")

    def choose_model(self, task: Task, device: torch.device) -> str:
        if self.model:
            return self.model
        if task == "classifier":  # Its input is small, so a GPU trains even `large` in a minute.
            return "small" if device.type == "cpu" else "large"
        # In fp32, a CPU gets through too few iterations of `small` within a time limit.
        is_slow = device.type == "cpu" and not torch.cpu._is_avx512_bf16_supported()
        return "nano" if is_slow and not self.epochs else "small"

    def choose_minutes(self, device: torch.device) -> float | None:
        return self.minutes or (_CPU_MINUTES if device.type == "cpu" and not self.epochs else None)


@dataclass(frozen=True)
class Recipe:
    cfg: str
    weights: Weights | None
    """The weights to start from, or None if the template has none."""
    notes: list[str]


def make_recipe(
    template: Template,
    dataset: Dataset,
    options: RecipeOptions,
    device: torch.device,
    world_size: int,
) -> Recipe:
    """Adapt the template to the data. Under a time limit, `max_batches` is only an upper bound."""
    net, images = template.net, len(dataset.train)
    truth = np.concatenate([dataset.labels.get(image, NO_BOXES) for image in dataset.train])
    adapted = adapt_template(template, dataset.names, truth, seed=0)
    batch, size = adapt_cfg.choose_batch(net), (net.settings.width, net.settings.height)
    # A cfg or a model file that the user names keeps its own batch and size.
    if has_pretrained_backbone(model := options.choose_model(dataset.task, device)):
        if net.heads:
            scale = _BINARY_SCALE if model == BINARY_PRESET else 1
            size = _round_to_stride(scale * _fit_size_to_objects(max(size) / scale, dataset))
        else:
            size = _fit_size_to_photos(max(size), dataset)
        cpu_minutes = options.choose_minutes(device) if device.type == "cpu" else None
        if device.type == "cpu":
            batch = _CPU_BATCH if net.heads else batch // 2
        frozen_stride = _MAX_FROZEN_STRIDE
        if cpu_minutes:
            full_size, size = size, _fit_size_to_time(size, batch, 60 * cpu_minutes)
            if size != full_size and net.heads and model == "nano":
                frozen_stride = _SHORT_RUN_FROZEN_STRIDE
            # Mixup prevents overfitting, and this run is too short to overfit.
            adapted.cfg.set(net.net_section, mixup_prob=None)
        # A binary network's first layers are not frozen, because they must adapt to binarisation.
        if (cpu_minutes or net.heads) and model != BINARY_PRESET:
            _freeze_first_layers(adapted.cfg, net, frozen_stride)
    batch = world_size * math.ceil(batch / world_size)
    adapt_cfg.set_size(adapted.cfg, net, (options.size,) * 2 if options.size else size)
    iterations = adapt_cfg.set_schedule(
        adapted.cfg, net, images, len(dataset.names), batch, fine_tuning=template.is_trained
    )
    if options.epochs:
        iterations = math.ceil(options.epochs * images / batch)
    elif options.minutes:
        iterations *= _MAX_STRETCH
    cfg = adapt_cfg.rescale_schedule(str(adapted.cfg), iterations)
    return Recipe(cfg, adapted.weights, adapted.notes)


def choose_precision(net: Network, device: torch.device) -> str | None:
    """Return bf16 where it trains a preset faster than a CPU's default of fp32, or else None."""
    # oneDNN has no fast backward pass for depthwise convolutions in bf16.
    is_dense = all(each.options.groups == 1 for each in net.convolutions.values())
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if net.settings.pretrained and is_dense and is_native else None


def remove_run_options(text: str, *, unfreeze: bool) -> str:
    """Remove from a finished run's cfg what should not apply when its model is fine-tuned."""
    cfg, (net, *layers) = CfgText(text), parse_cfg(text, "")
    cfg.set(net, teacher=None, binarize_after=None)
    for section in layers if unfreeze else ():
        if "stopbackward" in section.values and section.values["stopbackward"].text == "1":
            cfg.set(section, stopbackward=None)
    return str(cfg)


def _fit_size_to_objects(side: float, dataset: Dataset) -> NDArray[np.float64]:
    """Return a detector's (width, height), given the long side that it was designed for.

    The input grows if the objects are small, shrinks if the photos are, and takes their shape.
    """
    if not (sizes := _sample_photo_sizes(dataset)):  # Training will report the unreadable images.
        return np.array([side, side])
    shapes = {image: size / size.max() for image, size in sizes.items()}
    boxes = np.concatenate([dataset.labels[image][:, 2:4] * shapes[image] for image in sizes])
    if len(boxes):
        wanted = _WANTED_BOX_PIXELS / float(np.median(np.sqrt(boxes.prod(1))))
        side = min(max(side, wanted), _MAX_GROWTH * side)
    photo_side = float(np.median([size.max() for size in sizes.values()]))
    side = min(side, max(_MAX_GROWTH * photo_side, _MIN_SIDE))
    return side * np.quantile([*shapes.values()], _SHAPE_QUANTILE, axis=0)


def _fit_size_to_photos(side: int, dataset: Dataset) -> tuple[int, int]:
    """Return a classifier's (width, height). It is `side`, or less if the photos are smaller."""
    photo_side = np.median([size.max() for size in _sample_photo_sizes(dataset).values()] or side)
    return _round_to_stride(np.full(2, min(side, max(photo_side, _MIN_CLASSIFIER_SIDE))))


def _fit_size_to_time(size: tuple[int, int], batch: int, seconds: float) -> tuple[int, int]:
    """Shrink the input for a CPU, because more iterations gain more than more pixels do."""
    pixels = seconds * torch.get_num_threads() * _PIXELS_PER_CORE_SECOND
    iterations = pixels / (batch * math.prod(size))
    scale = np.clip(math.sqrt(iterations / _MIN_CPU_ITERATIONS), _MIN_CPU_SCALE, 1)
    return _round_to_stride(scale * np.array(size))


def _freeze_first_layers(cfg: CfgText, net: Network, max_stride: int) -> None:
    """Freeze the layers with the largest feature maps, which cost much and have little to learn."""
    least_width = net.settings.width / max_stride
    *_, last = takewhile(lambda i: net.shapes[i].width >= least_width, range(len(net.layers)))
    cfg.set(net.layers[last].section, stopbackward=1)


def _sample_photo_sizes(dataset: Dataset) -> dict[Path, NDArray[np.int64]]:
    sample = dataset.train[:: math.ceil(len(dataset.train) / _SAMPLED_IMAGES)]
    return {image: size for image in sample if (size := _read_upright_size(image)).all()}


def _read_upright_size(image: Path) -> NDArray[np.int64]:
    stored = inspect_image(image)
    return np.array(stored.size[::-1] if stored.orientation.transpose else stored.size)


def _round_to_stride(size: NDArray[np.float64]) -> tuple[int, int]:
    width, height = (_STRIDE * max(1, round(side / _STRIDE)) for side in size.tolist())
    return width, height

"""Training a detector from a project's files."""

import gc
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch

from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.data.dataset import read_labelled_images
from dusknet.data.loader import detection_batches
from dusknet.devices import DeviceLike, choose_device
from dusknet.errors import DusknetError, StrPath, located
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.metrics.average_precision import MapOptions, MapReport
from dusknet.network import Network
from dusknet.notices import log
from dusknet.tasks.detector.finding import Detector, last_head
from dusknet.tasks.detector.scoring import ValidationSet
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.loop import Scoring, Watcher, run_training
from dusknet.training.trainer import Trainer

_FEWEST_ITERATIONS_BETWEEN_SCORES = 100


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    device: DeviceLike = None
    precision: str | None = None
    dialect: str | None = None
    seed: int | None = None
    clear: bool = False
    cache_mb: int | None = None
    map: bool = False
    map_epochs: int = 4
    map_options: MapOptions = field(default_factory=MapOptions)


def train_detector(
    data_path: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: TrainOptions,
    watcher: Watcher,
) -> Path:
    """Every input is read and checked before the first step."""
    seed = int(torch.randint(2**32, ())) if options.seed is None else options.seed
    if not 0 <= seed < 2**63:
        raise DusknetError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
    torch.manual_seed(seed)
    data, device = DataFile(data_path), choose_device(options.device)
    net = _starting_network(cfg, weights, options)
    head, settings = last_head(net), net.settings
    if data.options.classes not in (None, head.classes):
        data.section.warn(f"{cfg} has classes={head.classes}, and that is what counts", "classes")
    images = read_labelled_images(data.file("train"), head.classes)

    trainer = Trainer(net.to(device), precision=options.precision)
    scoring = _scoring(trainer, data, len(images), options) if options.map else None
    checkpoints = Checkpoints(net, data)
    batches = detection_batches(
        images,
        settings,
        head,
        range(trainer.iteration + 1, settings.max_batches + 1),
        device=device,
        dtype=trainer.dtype,
        seed=seed,
        cache_bytes=None if options.cache_mb is None else options.cache_mb << 20,
    )
    with closing(watcher), closing(batches):
        watcher.started(trainer, len(images))
        return run_training(trainer, batches, checkpoints, scoring, watcher)


def _starting_network(cfg: StrPath, weights: StrPath | None, options: TrainOptions) -> Network:
    net = Network.from_cfg(cfg, options.dialect)
    settings = net.settings
    if settings.batch == 1:
        cause = "batch=1 is the setting for testing; to train, set batch=64 or so"
        raise net.net_section.error(cause, "batch")
    if settings.max_batches == 0:
        raise net.net_section.error("training needs max_batches, above 0", "max_batches")
    if weights is not None:
        net.load_weights(weights, partial=True)
    if options.clear:
        net.seen = 0
    if (done := net.seen // settings.batch) >= settings.max_batches:
        cause = (
            f"has had {done} iterations, so max_batches={settings.max_batches} leaves none to "
            "take; add -clear to count from 0"
        )
        log.warning(located(cause, weights))
    return net


def _scoring(trainer: Trainer, data: DataFile, images: int, options: TrainOptions) -> Scoring:
    net = trainer.net
    validation = ValidationSet(data, read_names(data.file("names"), last_head(net).classes))

    def measure() -> MapReport:
        gc.collect()  # the last engine's graphs are cyclic, and hold a copy of the weights
        detector = Detector(Engine(net, Target(trainer.device, trainer.dtype)))
        return validation.mean_average_precision(detector, options.map_options)

    epochs = options.map_epochs * images // net.settings.batch
    name = f"mAP@{options.map_options.iou_thresh:.2f}"
    return Scoring(name, max(epochs, _FEWEST_ITERATIONS_BETWEEN_SCORES), measure)

"""Training a detector from a project's files."""

from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path

from dusknet.data.dataset import read_labelled_images
from dusknet.data.loader import detection_batches
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.metrics.average_precision import MapOptions, MapTally
from dusknet.tasks.detector.finding import Detector, last_head
from dusknet.tasks.detector.scoring import ValidationSet
from dusknet.tasks.starting import RunOptions, engine_so_far, starting, train_on_still_images
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.run import Run, Scoring, Watcher
from dusknet.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(RunOptions):
    map: bool = False
    map_epochs: int = 4
    map_options: MapOptions = field(default_factory=MapOptions)


def train_detector(
    data_path: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: DetectorOptions,
    watcher: Watcher,
) -> Path:
    """Every input is read and checked before the first step."""
    with starting(options) as start:
        data = DataFile(data_path)
        net = start.network(cfg, weights)
        head = last_head(net)
        train_on_still_images(net)
        for key in "cutmix", "label_smooth_eps":
            if getattr(net.settings, key):
                net.net_section.warn(f"in [net], {key} is for classifiers and has no effect", key)
        if data.options.classes not in (None, head.classes):
            data.section.warn(
                f"{cfg} has classes={head.classes}, and that is what counts", "classes"
            )
        images = read_labelled_images(data.file("train"), head.classes)

        trainer = start.trainer(net)
        batches = partial(detection_batches, images, net.settings, head)
        scoring = _scoring(trainer, data, len(images), options) if options.map else None
        run = Run("detector", len(images), batches, Checkpoints.of_project(net, data), scoring)
        return start.train(trainer, run, watcher)


def _scoring(trainer: Trainer, data: DataFile, images: int, options: DetectorOptions) -> Scoring:
    validation = ValidationSet(data, read_names(data.file("names"), last_head(trainer.net).classes))
    return Scoring(
        f"mAP@{options.map_options.iou_thresh:.2f}",
        options.map_epochs * images // trainer.net.settings.batch,
        lambda share: validation.tally(
            Detector(engine_so_far(trainer)), options.map_options, share
        ),
        lambda tallies: reduce(MapTally.merge, tallies).report(),
    )

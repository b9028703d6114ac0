"""Training a detector from a project's files."""

from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path

from dusknet.data.dataset import read_labelled_images
from dusknet.data.loader import load_detection_batches
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.metrics.average_precision import MapAccumulator, MapOptions
from dusknet.tasks.detector.finding import Detector, get_head_options
from dusknet.tasks.detector.scoring import ValidationSet
from dusknet.tasks.starting import TrainOptions, make_engine, open_session, require_single_frames
from dusknet.training.checkpoints import CheckpointWriter
from dusknet.training.run import Callback, TrainJob, Validation
from dusknet.training.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class DetectorTrainOptions(TrainOptions):
    map: bool = False
    map_epochs: int = 4
    map_options: MapOptions = field(default_factory=MapOptions)


def train_detector(
    data_path: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: DetectorTrainOptions,
    callback: Callback,
) -> Path:
    """Every input is read and checked before the first step."""
    with open_session(options) as start:
        data = DataFile(data_path)
        net = start.network(cfg, weights)
        head = get_head_options(net)
        require_single_frames(net)
        for key in "cutmix", "label_smooth_eps":
            if getattr(net.settings, key):
                net.net_section.warn(f"in [net], {key} is for classifiers and has no effect", key)
        if data.options.classes not in (None, head.classes):
            data.section.warn(
                f"{cfg} has classes={head.classes}, and that is what counts", "classes"
            )
        images = read_labelled_images(data.file("train"), head.classes)

        trainer = start.trainer(net)
        batches = partial(load_detection_batches, images, net.settings, head)
        validation = _make_validation(trainer, data, len(images), options) if options.map else None
        run = TrainJob(
            "detector", len(images), batches, CheckpointWriter.of_project(net, data), validation
        )
        return start.train(trainer, run, callback)


def _make_validation(
    trainer: Trainer, data: DataFile, images: int, options: DetectorTrainOptions
) -> Validation:
    validation = ValidationSet(
        data, read_names(data.file("names"), get_head_options(trainer.net).classes)
    )
    return Validation(
        f"mAP@{options.map_options.iou_thresh:.2f}",
        options.map_epochs * images // trainer.net.settings.batch,
        lambda shard: validation.tally(Detector(make_engine(trainer)), options.map_options, shard),
        lambda tallies: reduce(MapAccumulator.merge, tallies).report(),
    )

"""Training a classifier from a project's files."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from dusknet.data.class_labels import ClassifiedImages, read_classified_images
from dusknet.data.loader import Batches, LoaderConfig, load_classification_batches
from dusknet.data.share import Shard
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.metrics.accuracy import Accuracy
from dusknet.network import Network
from dusknet.tasks.classifier.guessing import Classifier, count_classes
from dusknet.tasks.classifier.scoring import accumulate_accuracy
from dusknet.tasks.classifier.views import crop_centre
from dusknet.tasks.starting import TrainOptions, make_engine, open_session, require_single_frames
from dusknet.training.checkpoints import CheckpointWriter
from dusknet.training.run import Callback, TrainJob, Validation
from dusknet.training.trainer import Trainer

_EPOCHS_BETWEEN_SCORES, _USUAL_TOP = 2, 5


@dataclass(frozen=True, kw_only=True)
class ClassifierTrainOptions(TrainOptions):
    topk: bool = False


def train_classifier(
    data_path: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: ClassifierTrainOptions,
    callback: Callback,
) -> Path:
    """Every input is read and checked before the first step."""
    with open_session(options) as start:
        data = DataFile(data_path)
        net = start.network(cfg, weights)
        classes = count_classes(net)
        require_single_frames(net)
        if data.options.classes not in (None, classes):
            cause = f"classes = {data.options.classes}, but {cfg} has {classes} outputs"
            raise data.section.error(cause, "classes")
        labels = read_names(data.file("labels", "names"), classes)
        images = read_classified_images(data.file("train"), labels)

        trainer = start.trainer(net)
        batches = partial(_batches, images, net, classes)
        count = len(images.images)
        scoring = _make_validation(trainer, data, labels, count) if options.topk else None
        run = TrainJob(
            "classifier", count, batches, CheckpointWriter.of_project(net, data), scoring
        )
        return start.train(trainer, run, callback)


def _batches(data: ClassifiedImages, net: Network, classes: int, config: LoaderConfig) -> Batches:
    tree = net.class_tree
    with closing(load_classification_batches(data, net.settings, classes, config)) as batches:
        for images, truth in batches:
            yield images, truth if tree is None else tree.conditional_truth(truth)


def _make_validation(
    trainer: Trainer, data: DataFile, labels: list[str], images: int
) -> Validation:
    validation = read_classified_images(data.validation_list(), labels)
    top = data.options.top or (_USUAL_TOP if len(labels) > _USUAL_TOP else 1)

    def measure(shard: Shard) -> Accuracy:
        classifier, own = Classifier(make_engine(trainer)), shard.of(len(validation.images))
        images = ClassifiedImages(validation.images[own], validation.classes[own])
        running = deque(accumulate_accuracy(classifier, images, top, crop_centre), 1)
        return running.pop() if running else Accuracy(top)

    every = _EPOCHS_BETWEEN_SCORES * images // trainer.net.settings.batch
    return Validation("top1", every, measure, partial(reduce, Accuracy.merge))

"""Training a classifier from a project's files."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

from dusknet.data.class_labels import ClassifiedImages, read_classified_images
from dusknet.data.loader import Batches, Feed, class_batches
from dusknet.data.share import Share
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.metrics.accuracy import Accuracy
from dusknet.network import Network
from dusknet.tasks.classifier.guessing import Classifier, class_count
from dusknet.tasks.classifier.scoring import running_accuracy
from dusknet.tasks.classifier.views import centre
from dusknet.tasks.starting import RunOptions, engine_so_far, starting, train_on_still_images
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.run import Run, Scoring, Watcher
from dusknet.training.trainer import Trainer

_EPOCHS_BETWEEN_SCORES, _USUAL_TOP = 2, 5


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions(RunOptions):
    topk: bool = False


def train_classifier(
    data_path: StrPath,
    cfg: StrPath,
    weights: StrPath | None,
    options: ClassifierOptions,
    watcher: Watcher,
) -> Path:
    """Every input is read and checked before the first step."""
    with starting(options) as start:
        data = DataFile(data_path)
        net = start.network(cfg, weights)
        classes = class_count(net)
        train_on_still_images(net)
        if data.options.classes not in (None, classes):
            cause = f"classes = {data.options.classes}, but {cfg} has {classes} outputs"
            raise data.section.error(cause, "classes")
        labels = read_names(data.file("labels", "names"), classes)
        images = read_classified_images(data.file("train"), labels)

        trainer = start.trainer(net)
        batches = partial(_batches, images, net, classes)
        count = len(images.images)
        scoring = _scoring(trainer, data, labels, count) if options.topk else None
        run = Run("classifier", count, batches, Checkpoints.of_project(net, data), scoring)
        return start.train(trainer, run, watcher)


def _batches(data: ClassifiedImages, net: Network, classes: int, feed: Feed) -> Batches:
    tree = net.class_tree
    with closing(class_batches(data, net.settings, classes, feed)) as batches:
        for images, truth in batches:
            yield images, truth if tree is None else tree.conditional_truth(truth)


def _scoring(trainer: Trainer, data: DataFile, labels: list[str], images: int) -> Scoring:
    validation = read_classified_images(data.validation_list(), labels)
    top = data.options.top or (_USUAL_TOP if len(labels) > _USUAL_TOP else 1)

    def measure(share: Share) -> Accuracy:
        classifier, own = Classifier(engine_so_far(trainer)), share.of(len(validation.images))
        images = ClassifiedImages(validation.images[own], validation.classes[own])
        running = deque(running_accuracy(classifier, images, top, centre), 1)
        return running.pop() if running else Accuracy(top)

    every = _EPOCHS_BETWEEN_SCORES * images // trainer.net.settings.batch
    return Scoring("top1", every, measure, partial(reduce, Accuracy.merge))

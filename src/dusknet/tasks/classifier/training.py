"""Training a classifier from a project's files."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from dusknet.data.class_labels import read_classified_images
from dusknet.data.loader import Batches, class_batches
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.layers.class_tree import ClassTree
from dusknet.metrics.accuracy import Accuracy
from dusknet.tasks.classifier.guessing import Classifier, class_count
from dusknet.tasks.classifier.scoring import running_accuracy
from dusknet.tasks.classifier.views import centre
from dusknet.tasks.starting import RunOptions, Start, engine_so_far, train_on_still_images
from dusknet.training.checkpoints import Checkpoints
from dusknet.training.loop import Run, Scoring, Watcher, run_training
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
    start, data = Start(options), DataFile(data_path)
    net = start.network(cfg, weights)
    classes = class_count(net)
    train_on_still_images(net)
    if data.options.classes not in (None, classes):
        cause = f"classes = {data.options.classes}, but {cfg} has {classes} outputs"
        raise data.section.error(cause, "classes")
    labels = read_names(data.file("labels", "names"), classes)
    images = read_classified_images(data.file("train"), labels)

    trainer = Trainer(net, precision=options.precision)
    batches = class_batches(images, net.settings, classes, start.feed(trainer, weights))
    if (tree := net.class_tree) is not None:
        batches = _with_ancestors(batches, tree)
    count = len(images.images)
    scoring = _scoring(trainer, data, labels, count) if options.topk else None
    run = Run("classifier", count, Checkpoints.of_project(net, data), scoring)
    return run_training(trainer, batches, run, watcher)


def _with_ancestors(batches: Batches, tree: ClassTree) -> Batches:
    with closing(batches):
        yield from ((images, tree.conditional_truth(truth)) for images, truth in batches)


def _scoring(trainer: Trainer, data: DataFile, labels: list[str], images: int) -> Scoring:
    validation = read_classified_images(data.validation_list(), labels)
    top = data.options.top or (_USUAL_TOP if len(labels) > _USUAL_TOP else 1)

    def measure() -> Accuracy:
        classifier = Classifier(engine_so_far(trainer))
        return deque(running_accuracy(classifier, validation, top, centre), 1).pop()

    every = _EPOCHS_BETWEEN_SCORES * images // trainer.net.settings.batch
    return Scoring(f"top{top}", every, measure)

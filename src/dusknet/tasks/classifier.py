"""Evaluating and training a classifier on a project's images."""

from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

from torch import Tensor

from dusknet.data.datasets import ClassifiedImages, read_classified_images
from dusknet.data.loader import Batches, LoaderConfig, load_classification_batches
from dusknet.data.shard import Shard
from dusknet.errors import StrPath
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_entries, read_names, select_images
from dusknet.inference.classifier import Classifier, Views, count_classes, crop_centre, take_top_k
from dusknet.inference.stream import stream_files
from dusknet.metrics.accuracy import Accuracy
from dusknet.model.network import Network
from dusknet.tasks.base import (
    TrainOptions,
    make_engine,
    open_session,
    refuse_detector_augmentation,
    require_single_frames,
)
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.writer import CheckpointWriter
from dusknet.training.job import TrainJob, Validation
from dusknet.training.trainer import Trainer

_EPOCHS_BETWEEN_VALIDATIONS, _DEFAULT_TOP = 2, 5
_LOG_LINE = (
    "{iteration}, {epochs:.3f}: {loss:f}, {average_loss:f} avg, {rate:f} rate, "
    "{seconds:f} seconds, {seen} images, {hours_left:f} hours left"
)


def accumulate_accuracy(
    classifier: Classifier, data: ClassifiedImages, top: int, views: Views
) -> Iterator[Accuracy]:
    accuracy = Accuracy(min(top, classifier.classes))
    for index, probabilities in stream_files(classifier, data.images, views):
        predicted = [class_id for class_id, _ in take_top_k(probabilities, top)]
        yield (accuracy := accuracy.accumulate(predicted, int(data.classes[index])))


def classify_list(
    classifier: Classifier, listing: Path, views: Views
) -> Iterator[tuple[Path, Tensor | None]]:
    """Yield a result for every entry of a list, so that the output lines up with the list.

    The probabilities are None for an image that is missing or cannot be decoded.
    """
    entries = read_entries(listing)
    images, remaining = select_images(entries, listing), iter(entries)
    for index, probabilities in stream_files(classifier, [each.image for each in images], views):
        while (entry := next(remaining)) != images[index]:
            yield entry.image, None
        yield entry.image, probabilities
    yield from ((entry.image, None) for entry in remaining)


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
    with open_session(options) as session:
        data = DataFile(data_path)
        net = session.load_network(cfg, weights)
        classes = count_classes(net)
        if data.options.classes not in (None, classes):
            cause = f"classes = {data.options.classes}, but {cfg} has {classes} outputs"
            raise data.section.make_error(cause, "classes")
        labels = read_names(data.find_file("labels", "names"), classes)
        images = read_classified_images(data.find_file("train"), labels)
        job = make_classifier_job(net, images, CheckpointWriter.from_data_file(net, data))
        trainer, count = session.make_trainer(net, labels), job.epoch_size
        validation = _make_validation(trainer, data, labels, count) if options.topk else None
        return session.train(trainer, replace(job, validation=validation), callback)


def make_classifier_job(
    net: Network, images: ClassifiedImages, checkpoints: CheckpointWriter
) -> TrainJob:
    """Return a job without a validation. Call this before the network gets a trainer."""
    require_single_frames(net)
    refuse_detector_augmentation(net)
    batches = partial(_load_batches, images, net)
    return TrainJob("classifier", _LOG_LINE, len(images.images), batches, checkpoints)


def _load_batches(data: ClassifiedImages, net: Network, config: LoaderConfig) -> Batches:
    tree, classes = net.class_tree, count_classes(net)
    with closing(load_classification_batches(data, net.settings, classes, config)) as batches:
        for images, truth in batches:
            yield images, truth if tree is None else tree.to_conditional_truth(truth)


def _make_validation(
    trainer: Trainer, data: DataFile, labels: list[str], images: int
) -> Validation:
    validation = read_classified_images(data.find_valid_list(), labels)
    top = data.options.top or (_DEFAULT_TOP if len(labels) > _DEFAULT_TOP else 1)

    def measure(shard: Shard) -> Accuracy:
        classifier, own = Classifier(make_engine(trainer)), shard.get_slice(len(validation.images))
        images = ClassifiedImages(validation.images[own], validation.classes[own])
        running = deque(accumulate_accuracy(classifier, images, top, crop_centre), 1)
        return running.pop() if running else Accuracy(top)

    interval = _EPOCHS_BETWEEN_VALIDATIONS * images // trainer.net.settings.batch
    return Validation("top1", interval, measure, partial(reduce, Accuracy.merge))

"""What `dusknet train` does with a teacher before it trains: check it, and let it label images."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.model_file import ModelFile, is_model_file
from dusknet.formats.sources import find_photos
from dusknet.graph.compile import Target
from dusknet.inference.classifier import Classifier
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.engine import Engine
from dusknet.inference.stream import read_images, stream_files
from dusknet.log import log
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.project.dataset import Dataset
from dusknet.project.split import identify_photos
from dusknet.tasks.base import TrainSession
from dusknet.tasks.distillation import check_architectures, check_names

Label = TypeVar("Label")

_THUMBNAIL_SIDE = 12
# Resizing or compressing a photo changes its thumbnail's pixels by at most this much, out of 255.
_MAX_DIFFERENCE = 4


class TrainedModel(NamedTuple):
    net: Network
    contents: ModelFile


def load_teacher(path: StrPath, dataset: Dataset, student: Network) -> TrainedModel:
    if not is_model_file(path):
        cause = "is not a model file. Train the teacher first, and name its model.safetensors"
        raise DusknetError(cause, path)
    net, contents = load_with_contents(path)
    if bool(net.heads) != (dataset.task == "detector"):
        raise DusknetError(f"is not a {dataset.task}, so it cannot teach on this data set", path)
    if not contents.names:
        raise DusknetError("has no class names; `dusknet export -names FILE` adds them", path)
    check_names(contents.names, dataset.names, path)
    check_architectures(student, net.eval())
    return TrainedModel(net, contents)


def find_unlabelled_images(source: str, dataset: Dataset) -> list[Path]:
    """List the images in `source`, without copies of the data set's own.

    A validation or test image is recognised even if it was resized or saved again, because training
    on it would raise the score unfairly.
    """
    given = find_photos(source)
    scored = dataset.valid + dataset.test
    keys = identify_photos(list(dict.fromkeys(dataset.train + scored + given)))
    taken = {keys[image] for image in dataset.train + scored}
    images = [image for image in given if keys[image] not in taken]
    tree = KDTree([thumbnail for _, thumbnail in _make_thumbnails(scored)])
    is_copy = {
        image: bool(tree.query_ball_point(thumbnail, _MAX_DIFFERENCE, p=np.inf))
        for image, thumbnail in _make_thumbnails(images)
    }
    if images and not is_copy:
        raise DusknetError("holds no new image that can be read", source)
    if all(is_copy.values()):
        raise DusknetError("holds only copies of the data set's own images", source)
    # An unreadable image has no thumbnail. It is kept here, so that labelling reports it.
    images = [image for image in images if not is_copy.get(image)]
    if skipped := len(given) - len(images):
        log.info(f"{source}: copies of the data set's images are left out ({skipped})")
    return images


def add_pseudo_labels(
    dataset: Dataset, images: list[Path], teacher: TrainedModel, session: TrainSession
) -> Dataset:
    """Add `images` to the training set, with the teacher's predictions as their labels."""
    (net, contents), group = teacher, session.process_group
    engine = Engine(net, Target.from_options(session.device, None, contents.xnor_padding))
    own = images[group.shard.get_slice(len(images))]

    def gather(by_index: Iterable[tuple[int, Label]]) -> dict[Path, Label]:
        parts = group.gather({own[index]: label for index, label in by_index})
        return {image: label for part in parts for image, label in part.items()}

    if dataset.task == "detector":
        found = stream_files(Detector(engine), own, DetectOptions(contents.thresh, contents.nms))
        labels = gather((index, boxes.to_truth()) for index, boxes in found)
        if not any(map(len, labels.values())):
            log.warning("the teacher found no object, so the unlabelled images count as background")
        return replace(dataset, train=[*dataset.train, *labels], labels=dataset.labels | labels)
    classifier = Classifier(engine)
    answers = stream_files(classifier, own, classifier.default_views)
    classes = gather((index, int(scores.argmax())) for index, scores in answers)
    return replace(dataset, train=[*dataset.train, *classes], classes=dataset.classes | classes)


def _make_thumbnails(images: list[Path]) -> Iterator[tuple[Path, NDArray[np.uint8]]]:
    """Yield each readable image with its thumbnail, as a flat array."""
    with closing(read_images(images, 1)) as results:
        for image, pixels in zip(images, results, strict=True):
            if not isinstance(pixels, DusknetError):
                small = Image.fromarray(pixels).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
                yield image, np.asarray(small).ravel()

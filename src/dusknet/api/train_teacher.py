"""What `dusknet train` does with a teacher before it trains: check it, and let it label images."""

from dataclasses import replace
from pathlib import Path

from dusknet.errors import DusknetError
from dusknet.formats.model_file import ModelFile, is_model_file
from dusknet.formats.sources import find_sources
from dusknet.graph.compile import Target
from dusknet.inference.classifier import Classifier
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.engine import Engine
from dusknet.inference.stream import stream_files
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.project.dataset import Dataset
from dusknet.project.split import identify_photos
from dusknet.tasks.base import TrainSession


def load_teacher(path: str, dataset: Dataset) -> tuple[Network, ModelFile]:
    if not is_model_file(path):
        raise DusknetError("is not a model file, such as the one that `train` writes", path)
    net, contents = load_with_contents(path)
    if contents.names != dataset.names or bool(net.heads) != (dataset.task == "detector"):
        cause = (
            f"cannot teach on this data set. A teacher must be a {dataset.task} of the same "
            "classes, in the same order. Train or fine-tune it on the data set first"
        )
        raise DusknetError(cause, path)
    return net, contents


def find_unlabelled_images(source: str, dataset: Dataset) -> list[Path]:
    """List the images in `source`, without copies of the data set's own, which would leak."""
    sources = find_sources([source])
    if error := next((each.error for each in sources if each.error), None):
        raise error
    images = [Path(each.name) for each in sources if not each.is_video]
    known = dataset.train + dataset.valid + dataset.test
    keys = identify_photos(list(dict.fromkeys(known + images)))
    taken = {keys[image] for image in known}
    if not (images := [image for image in images if keys[image] not in taken]):
        raise DusknetError("has no image that is not in the data set already", source)
    return images


def add_pseudo_labels(
    dataset: Dataset, images: list[Path], teacher: str, session: TrainSession
) -> Dataset:
    """Add `images` to the training set, with the teacher's predictions as their labels."""
    net, contents = load_teacher(teacher, dataset)
    engine = Engine.adopt(net, Target.from_options(session.device, None, contents.xnor_padding))
    group = session.process_group
    own = images[group.shard.get_slice(len(images))]
    if dataset.task == "detector":
        found = stream_files(Detector(engine), own, DetectOptions(contents.thresh, contents.nms))
        by_rank = group.gather({own[index]: boxes.to_truth() for index, boxes in found})
        labels = {image: truth for part in by_rank for image, truth in part.items()}
        return replace(dataset, train=[*dataset.train, *labels], labels=dataset.labels | labels)
    classifier = Classifier(engine)
    answers = stream_files(classifier, own, classifier.default_views)
    parts = group.gather({own[index]: int(scores.argmax()) for index, scores in answers})
    classes = {image: class_id for part in parts for image, class_id in part.items()}
    return replace(dataset, train=[*dataset.train, *classes], classes=dataset.classes | classes)

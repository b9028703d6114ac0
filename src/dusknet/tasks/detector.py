"""Evaluating and training a detector on a project's images."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path

from dusknet.data.datasets import NO_BOXES, LabelledImages, read_difficult, read_labelled_images
from dusknet.data.loader import Batches, LoaderConfig, load_detection_batches
from dusknet.data.shard import UNSHARDED, Shard
from dusknet.errors import StrPath
from dusknet.formats.boxes import Boxes
from dusknet.formats.datafile import DataFile
from dusknet.formats.labels import Truth
from dusknet.formats.lists import read_image_list, read_names
from dusknet.formats.results import write_coco, write_voc
from dusknet.formats.writing import make_folder
from dusknet.inference.detector import DetectOptions, Detector, get_head_options
from dusknet.inference.stream import stream_files
from dusknet.metrics.detection import MapAccumulator, MapOptions, MapReport, Recall
from dusknet.model.network import Network
from dusknet.tasks.base import TrainOptions, make_engine, open_session, require_single_frames
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.writer import CheckpointWriter
from dusknet.training.job import TrainJob, Validation
from dusknet.training.trainer import Trainer

_MAP_DETECTION = DetectOptions(thresh=0.005, nms=0.45)
_RECALL_DETECTION = DetectOptions(thresh=0.001, nms=0.4, proposals=True)
_LOG_LINE = (
    " {iteration}: {loss:f}, {average_loss:f} avg loss, {rate:f} rate, {seconds:f} seconds, "
    "{seen} images, {hours_left:f} hours left"
)

ImageListener = Callable[[Boxes, Truth], None]


class ValidationSet:
    def __init__(self, data: DataFile, names: list[str]) -> None:
        self._names = names
        self._data = read_labelled_images(data.find_valid_list(), len(names))
        self._difficult = [NO_BOXES] * len(self._data)
        if data.options.difficult:
            self._difficult = read_difficult(data, self._data.images, len(names))

    def compute_map(
        self, detector: Detector, options: MapOptions, *listeners: ImageListener
    ) -> MapReport:
        """Return the mAP report. Each listener is called with each image's detections and truth."""
        return self.accumulate_map(detector, options, UNSHARDED, *listeners).report()

    def accumulate_map(
        self, detector: Detector, options: MapOptions, shard: Shard, *listeners: ImageListener
    ) -> MapAccumulator:
        accumulator, own = MapAccumulator(self._names, options), shard.get_slice(len(self._data))
        labels, difficult = self._data.labels[own], self._difficult[own]
        for index, boxes in stream_files(detector, self._data.images[own], _MAP_DETECTION):
            counted = accumulator.add(boxes, labels[index], difficult[index])
            for listener in listeners:
                listener(counted, labels[index])
        return accumulator

    def accumulate_recall(self, detector: Detector) -> Iterator[Recall]:
        recall = Recall()
        for index, proposals in stream_files(detector, self._data.images, _RECALL_DETECTION):
            recall = recall.accumulate(proposals, self._data.labels[index])
            yield recall


def write_submission(
    detector: Detector, data: DataFile, names: list[str], options: DetectOptions, stem: str | None
) -> list[Path]:
    """Save the detections on `valid` for an external evaluator, in the format that `eval` sets."""
    style = data.options.eval
    if style not in ("voc", "coco"):
        raise data.section.make_error(f"eval = {style} is not offered; use voc or coco", "eval")
    images = list(dict.fromkeys(read_image_list(data.find_valid_list())))
    make_folder(folder := data.get_folder("results"))
    results = stream_files(detector, images, options)
    if style == "voc":
        return write_voc(images, results, names, folder, stem or "comp4_det_test_")
    path = folder / f"{stem or 'coco_results'}.json"
    write_coco(images, results, names, path)
    return [path]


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
    with open_session(options) as session:
        data = DataFile(data_path)
        net = session.load_network(cfg, weights)
        head = get_head_options(net)
        if data.options.classes not in (None, head.classes):
            cause = f"{cfg} has classes={head.classes}, and that is what counts"
            data.section.warn(cause, "classes")
        images = read_labelled_images(data.find_file("train"), head.classes)
        job = make_detector_job(net, images, CheckpointWriter.from_data_file(net, data))
        needs_names = net.settings.teacher and data.options.names
        names = read_names(data.find_file("names"), head.classes) if needs_names else []
        trainer = session.make_trainer(net, names)
        validation = _make_validation(trainer, data, len(images), options) if options.map else None
        return session.train(trainer, replace(job, validation=validation), callback)


def make_detector_job(
    net: Network, images: LabelledImages, checkpoints: CheckpointWriter
) -> TrainJob:
    """Return a job without a validation. Call this before the network gets a trainer."""
    require_single_frames(net)
    _check_augmentation(net)

    def load_batches(config: LoaderConfig) -> Batches:
        head = get_head_options(net)
        return load_detection_batches(images, net.settings, head, config, lambda: net.settings)

    return TrainJob("detector", _LOG_LINE, len(images), load_batches, checkpoints)


def _check_augmentation(net: Network) -> None:
    """Refuse the combinations that are not implemented, and warn of options without effect."""
    for key in "cutmix", "label_smooth_eps":
        if getattr(net.settings, key):
            net.net_section.warn(f"in [net], {key} is for classifiers and has no effect", key)
    if net.settings.zoom is None:
        for key in "stretch", "mixup_prob":
            if getattr(net.settings, key):
                raise net.net_section.make_error(f"{key} needs zoom, which may be 0", key)
        return
    if net.settings.mixup:
        cause = "mixup is not supported together with zoom; use mixup_prob=0.25 instead"
        raise net.net_section.make_error(cause, "mixup")
    last_head = [*net.heads.values()][-1].section
    for key in "jitter", "resize":
        if key in last_head.values:
            last_head.warn(f"{key} has no effect, because zoom in [net] replaces it", key)


def _make_validation(
    trainer: Trainer, data: DataFile, images: int, options: DetectorTrainOptions
) -> Validation:
    names = read_names(data.find_file("names"), get_head_options(trainer.net).classes)
    valid, map_options = ValidationSet(data, names), options.map_options
    return Validation(
        f"mAP@{map_options.iou_thresh:.2f}",
        options.map_epochs * images // trainer.net.settings.batch,
        lambda shard: valid.accumulate_map(Detector(make_engine(trainer)), map_options, shard),
        lambda accumulators: reduce(MapAccumulator.merge, accumulators).report(),
    )

"""Scoring a detector on a project's validation images."""

from collections.abc import Callable, Iterator
from pathlib import Path

from dusknet.data.dataset import NO_BOXES, read_image_labels, read_labelled_images
from dusknet.data.share import UNSHARDED, Shard
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.files import make_folder
from dusknet.formats.found import Boxes
from dusknet.formats.labels import Truth, find_label_path
from dusknet.formats.lists import read_entries, read_image_list
from dusknet.formats.results import write_coco, write_voc
from dusknet.metrics.average_precision import MapAccumulator, MapOptions, MapReport
from dusknet.metrics.recall import Recall
from dusknet.notices import WarningCounter
from dusknet.tasks.detector.finding import DetectOptions, Detector

_MAP_SEARCH = DetectOptions(thresh=0.005, nms=0.45)
_RECALL_SEARCH = DetectOptions(thresh=0.001, nms=0.4, proposals=True)


class ValidationSet:
    def __init__(self, data: DataFile, names: list[str]) -> None:
        self._names = names
        self._data = read_labelled_images(data.validation_list(), len(names))
        self._difficult = [NO_BOXES] * len(self._data)
        if data.options.difficult:
            self._difficult = self._read_difficult(data)

    def mean_average_precision(
        self, detector: Detector, options: MapOptions, *others: Callable[[Boxes, Truth], None]
    ) -> MapReport:
        """`others` hear of each image's detections and truth too."""
        return self.tally(detector, options, UNSHARDED, *others).report()

    def tally(
        self,
        detector: Detector,
        options: MapOptions,
        shard: Shard,
        *others: Callable[[Boxes, Truth], None],
    ) -> MapAccumulator:
        tally, own = MapAccumulator(self._names, options), shard.of(len(self._data))
        labels, difficult = self._data.labels[own], self._difficult[own]
        for index, found in detector.scan(self._data.images[own], _MAP_SEARCH):
            counted = tally.add(found, labels[index], difficult[index])
            for other in others:
                other(counted, labels[index])
        return tally

    def accumulate_recall(self, detector: Detector) -> Iterator[Recall]:
        recall = Recall()
        for index, proposals in detector.scan(self._data.images, _RECALL_SEARCH):
            recall = recall.plus(proposals, self._data.labels[index])
            yield recall

    def _read_difficult(self, data: DataFile) -> list[Truth]:
        """A list parallel to `valid`, of which only the label files need exist."""
        listing = data.file("difficult")
        entries, valid = read_entries(listing), read_entries(data.file("valid", "train"))
        if len(entries) != len(valid):
            cause = f"has {len(entries)} lines, but must match the {len(valid)} of `valid`"
            raise DusknetError(cause, listing)
        # Pair the lines before leaving out missing images, which would shift the later ones.
        paired = {each.image: entry.image for each, entry in zip(valid, entries, strict=True)}
        boxes = []
        with WarningCounter() as tally:
            for path in (paired[image] for image in self._data.images):
                # The image need not exist, so its label file tells what the path is relative to.
                image = path if find_label_path(path).exists() else listing.parent / path
                boxes.append(read_image_labels(image, len(self._names), tally))
        return boxes


def write_submission(
    detector: Detector, data: DataFile, names: list[str], search: DetectOptions, stem: str | None
) -> list[Path]:
    """Save the detections on `valid` for outside scoring, in the format that `eval` names."""
    kind = data.options.eval
    if kind not in ("voc", "coco"):
        raise data.section.error(f"eval = {kind} is not offered; use voc or coco", "eval")
    images = list(dict.fromkeys(read_image_list(data.validation_list())))
    make_folder(folder := data.folder("results"))
    results = detector.scan(images, search)
    if kind == "voc":
        return write_voc(images, results, names, folder, stem or "comp4_det_test_")
    path = folder / f"{stem or 'coco_results'}.json"
    write_coco(images, results, names, path)
    return [path]

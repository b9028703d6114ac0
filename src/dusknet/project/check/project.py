"""Checking a project's data files and images. A subprocess checks the cfg and weights."""

import filecmp
import json
import math
import os
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dusknet import limits
from dusknet.data.datasets import read_classified_images, read_labelled_images
from dusknet.errors import DusknetError, add_location
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import read_image, read_image_size
from dusknet.formats.labels import Truth
from dusknet.formats.lists import read_names
from dusknet.formats.reading import read_lines
from dusknet.log import WarningCounter, log
from dusknet.metrics.anchors import match_anchors
from dusknet.project.check.findings import Finding, Findings, NetworkFacts
from dusknet.viz.draw import draw_caption, draw_truth, tile_pictures
from dusknet.viz.fonts import replace_undrawable

_SAMPLES, _COLUMNS, _SAMPLE_SIZE = 12, 4, (400, 300)
_POOR_IOU, _TINY_PIXELS, _NOTABLE_FRACTION = 0.3, 4, 0.05
_HEADER_BYTES, _TRAILER_BYTES = 1 << 16, 16
_JPEG_AND_PNG_ENDS = b"\xff\xd9", b"IEND\xaeB`\x82"
_Hashes = dict[tuple[int, int], Path]
"""Maps (file size, CRC-32 of the first bytes) to an image, for finding duplicates."""


@dataclass(frozen=True)
class Split:
    images: list[Path]
    classes: NDArray[np.int64]
    """The class id of each box or, for a classifier, of each image."""
    labels: list[Truth] | None = None


@dataclass(frozen=True)
class BoxSizes:
    sides: NDArray[np.float64]
    """The 5th, 50th and 95th percentiles of box width and height, in network input pixels."""
    anchors: NDArray[np.float64]
    box_counts: NDArray[np.int64]
    """For each anchor, the number of boxes that have their highest IoU with it."""
    mean_iou: float


class ProjectCheck:
    def __init__(self, data: str, cfg: str, weights: str | None, decode: bool) -> None:
        self.findings = findings = Findings()
        self.names: list[str] = []
        self.splits: dict[str, Split] = {}
        self.box_sizes: BoxSizes | None = None
        self._net = self._check_network(cfg, weights)
        with findings.collect():
            self._check_data(DataFile(data), cfg, decode)

    def draw_samples(self) -> Image.Image | None:
        if not self.splits:
            return None
        split, pictures = next(iter(self.splits.values())), []
        count = len(split.images)
        for number in random.Random(0).sample(range(count), min(count, _SAMPLES)):
            with suppress(DusknetError):
                picture = Image.fromarray(read_image(split.images[number]))
                scale = min(_SAMPLE_SIZE[0] / picture.width, _SAMPLE_SIZE[1] / picture.height)
                pixels = np.asarray(picture.resize([max(1, int(scale * n)) for n in picture.size]))
                if split.labels is None:
                    class_id = split.classes[number]
                    name = replace_undrawable(self.names[class_id], class_id)
                    pictures.append(Image.fromarray(draw_caption(pixels, [name])))
                else:
                    pictures.append(draw_truth(pixels, split.labels[number], self.names))
        return tile_pictures(pictures, _COLUMNS) if pictures else None

    def _check_network(self, cfg: str, weights: str | None) -> NetworkFacts:
        command = [sys.executable, "-m", f"{__package__}.network", cfg, *filter(None, [weights])]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            last_line = result.stderr.strip().rpartition("\n")[2]
            with self.findings.collect():
                log.error(add_location(f"could not be checked: {last_line}", cfg))
            return NetworkFacts()
        answer = json.loads(result.stdout)
        self.findings.items |= dict.fromkeys(Finding(*each) for each in answer["findings"])
        return NetworkFacts(*answer["facts"])

    def _check_data(self, data: DataFile, cfg: str, decode: bool) -> None:
        classes = self._net.classes or data.options.classes
        detects = not data.options.labels if self._net.detects is None else self._net.detects
        if data.options.classes not in (None, classes):
            data.section.warn(f"{cfg} has {classes} classes", "classes")
        with self.findings.collect():
            path = data.find_file("names") if detects else data.find_file("labels", "names")
            self.names = read_names(path, classes or len(read_lines(path)))
        for key in "train", "valid":
            with self.findings.collect():
                listing = data.find_file(key) if key == "train" else data.find_valid_list()
                self._read_split(key, listing, classes, detects)
        with WarningCounter() as warnings:
            hashes = [_check_images(each.images, decode, warnings) for each in self.splits.values()]
            if len(hashes) == 2 and data.options.valid:
                _warn_of_overlap(hashes[0], hashes[1], warnings)
        most = max((int(each.classes.max(initial=0)) for each in self.splits.values()), default=-1)
        self.names += map(str, range(len(self.names), classes or most + 1))
        if train := self.splits.get("train"):
            self._check_training_set(train, data.find_file("train"))

    def _read_split(self, key: str, listing: Path, classes: int | None, detects: bool) -> None:
        if detects:
            boxed = read_labelled_images(listing, classes, keep_going=True)
            class_ids = np.concatenate(boxed.labels)[:, 4].astype(np.int64)
            self.splits[key] = Split(boxed.images, class_ids, boxed.labels)
        elif self.names:
            classified = read_classified_images(listing, self.names)
            self.splits[key] = Split(classified.images, classified.classes)

    def _check_training_set(self, train: Split, listing: Path) -> None:
        with WarningCounter() as warnings:
            for absent in sorted({*range(len(self.names))} - {*np.unique(train.classes)}):
                cause = f"has no example of class {absent}, {self.names[absent]}"
                warnings.warn("classes without examples", add_location(cause, listing))
        if not (train.labels and self._net.size and len(train.classes)):
            return
        sizes = np.concatenate(train.labels)[:, 2:4] * np.array(self._net.size)
        flaws = self._check_anchors(sizes) if self._net.anchors else {}
        flaws[f"are under {_TINY_PIXELS} pixels in the input"] = sizes.min(1) < _TINY_PIXELS
        for flaw, boxes in flaws.items():
            if (fraction := boxes.mean()) > _NOTABLE_FRACTION:
                log.warning(add_location(f"{fraction:.0%} of its boxes {flaw}", listing))

    def _check_anchors(self, sizes: NDArray[np.float64]) -> dict[str, NDArray[np.bool_]]:
        """Set `box_sizes`. For each flaw, return a mask of the boxes that have it."""
        anchors = np.array(sorted(self._net.anchors, key=np.prod)) * np.array(self._net.size)
        ious, best = match_anchors(sizes, anchors)
        percentiles = np.percentile(sizes, (5, 50, 95), axis=0)
        counts = np.bincount(best, minlength=len(anchors))
        self.box_sizes = BoxSizes(percentiles, anchors, counts, float(ious.mean()))
        unused = np.reshape(self._net.unused_anchors, (-1, 2))
        untrained = match_anchors(sizes, np.vstack([anchors, unused]))[1] >= len(anchors)
        return {
            "fit an anchor best that is in no mask=, and may not be trained on": untrained,
            "fit no anchor well; see `dusknet detector calc_anchors`": ious < _POOR_IOU,
        }


def _check_images(images: list[Path], decode: bool, warnings: WarningCounter) -> _Hashes:
    """Warn about unreadable images. Return a hash for each of the readable ones."""
    # Unless `decode` is set, a file that looks complete is not decoded.
    hashes: _Hashes = {}
    for image in images:
        try:
            header, trailer, length = _read_ends(image)
            looks_complete = not decode and trailer.endswith(_JPEG_AND_PNG_ENDS)
            pixels = math.prod(read_image_size(image)) if looks_complete else 0
            if not 0 < pixels <= limits.IMAGE_PIXELS:
                read_image(image)
        except DusknetError as error:
            warnings.warn("unreadable images", str(error))
        else:
            hashes.setdefault((length, crc32(header)), image)
    return hashes


def _warn_of_overlap(train: _Hashes, valid: _Hashes, warnings: WarningCounter) -> None:
    for key, image in valid.items():
        if (duplicate := train.get(key)) and filecmp.cmp(image, duplicate, shallow=False):
            alias = "" if duplicate == image else f", as {duplicate}"
            cause = f"is trained on too{alias}, which inflates the validation score"
            warnings.warn("images in both splits", add_location(cause, image))


def _read_ends(path: Path) -> tuple[bytes, bytes, int]:
    try:
        with path.open("rb", buffering=0) as file:
            header, length = file.read(_HEADER_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, length - _TRAILER_BYTES))
            return header, file.read(_TRAILER_BYTES), length
    except OSError:
        return b"", b"", 0  # The caller then calls `read_image`, which reports the error.

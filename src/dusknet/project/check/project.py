"""Checking a whole project."""

import json
import random
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dusknet.data.datasets import NO_BOXES, read_classified_images, read_labelled_images
from dusknet.errors import DusknetError, add_location
from dusknet.formats.datafile import DataFile
from dusknet.formats.images import read_image
from dusknet.formats.labels import Truth
from dusknet.formats.lists import read_names
from dusknet.formats.text import read_lines
from dusknet.log import WarningCounter, log
from dusknet.metrics.anchors import match_anchors
from dusknet.project.check.findings import Finding, Findings
from dusknet.project.check.images import examine_images, warn_of_overlap
from dusknet.viz.draw import draw_caption, draw_truth, tile_pictures

_SAMPLES, _COLUMNS, _SAMPLE_SIZE = 12, 4, (400, 300)
_POOR_FIT, _TINY_PIXELS, _NOTABLE_SHARE = 0.3, 4, 0.05


@dataclass(frozen=True)
class NetworkFacts:
    """The defaults stand in for a cfg that cannot be built."""

    detects: bool | None = None
    classes: int | None = None
    size: tuple[int, int] | None = None
    anchors: list[tuple[float, float]] = field(default_factory=list)
    """As fractions of the image."""
    idle_anchors: list[tuple[float, float]] = field(default_factory=list)
    """In pixels."""


@dataclass(frozen=True)
class Split:
    images: list[Path]
    classes: NDArray[np.int64]
    """Of each box, or for a classifier, of each image."""
    labels: list[Truth] | None = None


@dataclass(frozen=True)
class BoxSizes:
    sides: NDArray[np.float64]
    """The 5th, 50th and 95th percentile of the width and height, in the network's pixels."""
    anchors: NDArray[np.float64]
    best_for: NDArray[np.int64]
    """How many boxes each anchor fits best."""
    mean_fit: float


class ProjectCheck:
    def __init__(self, data: str, cfg: str, weights: str | None, decode: bool) -> None:
        self.findings = findings = Findings()
        self.names: list[str] = []
        self.splits: dict[str, Split] = {}
        self.box_sizes: BoxSizes | None = None
        self._net = self._examine_network(cfg, weights)
        with findings.gathering():
            self._examine_data(DataFile(data), cfg, decode)

    def sample_sheet(self) -> Image.Image | None:
        split, pictures = next(iter(self.splits.values()), None), []
        count = len(split.images) if split else 0
        for number in random.Random(0).sample(range(count), min(count, _SAMPLES)):
            assert split is not None
            with suppress(DusknetError):
                picture = Image.fromarray(read_image(split.images[number]))
                scale = min(
                    most / side for most, side in zip(_SAMPLE_SIZE, picture.size, strict=True)
                )
                pixels = np.asarray(picture.resize([max(1, int(scale * n)) for n in picture.size]))
                if split.labels is None:
                    name = self.names[split.classes[number]]
                    pictures.append(Image.fromarray(draw_caption(pixels, [name])))
                else:
                    pictures.append(draw_truth(pixels, split.labels[number], self.names))
        return tile_pictures(pictures, _COLUMNS) if pictures else None

    def _examine_network(self, cfg: str, weights: str | None) -> NetworkFacts:
        command = [sys.executable, "-m", f"{__package__}.network", cfg, *filter(None, [weights])]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            last_words = result.stderr.strip().rpartition("\n")[2]
            with self.findings.gathering():
                log.error(add_location(f"could not be checked: {last_words}", cfg))
            return NetworkFacts()
        answer = json.loads(result.stdout)
        self.findings.found |= dict.fromkeys(Finding(*each) for each in answer["findings"])
        return NetworkFacts(**answer["facts"])

    def _examine_data(self, data: DataFile, cfg: str, decode: bool) -> None:
        classes = self._net.classes or data.options.classes
        detects = not data.options.labels if self._net.detects is None else self._net.detects
        if data.options.classes not in (None, classes):
            data.section.warn(f"{cfg} has {classes} classes", "classes")
        with self.findings.gathering():
            path = data.file("names") if detects else data.file("labels", "names")
            self.names = read_names(path, classes or len(read_lines(path)))
        for key in "train", "valid":
            with self.findings.gathering():
                listing = data.file(key) if key == "train" else data.validation_list()
                self._read_split(key, listing, classes, detects)
        with WarningCounter() as tally:
            prints = [examine_images(each.images, decode, tally) for each in self.splits.values()]
            if len(prints) == 2 and data.options.valid:
                warn_of_overlap(prints[0], prints[1], tally)
        most = max((int(each.classes.max(initial=0)) for each in self.splits.values()), default=-1)
        self.names += map(str, range(len(self.names), classes or most + 1))
        if train := self.splits.get("train"):
            self._examine_training_set(train, data.file("train"))

    def _read_split(self, key: str, listing: Path, classes: int | None, detects: bool) -> None:
        if detects:
            boxed = read_labelled_images(listing, classes, past_errors=True)
            kinds = np.concatenate(boxed.labels)[:, 4].astype(np.int64)
            self.splits[key] = Split(boxed.images, kinds, boxed.labels)
        elif self.names:
            classified = read_classified_images(listing, self.names)
            self.splits[key] = Split(classified.images, classified.classes)

    def _examine_training_set(self, train: Split, listing: Path) -> None:
        with WarningCounter() as tally:
            for absent in sorted({*range(len(self.names))} - {*np.unique(train.classes)}):
                cause = f"has no example of class {absent}, {self.names[absent]}"
                tally.warn("classes without examples", add_location(cause, listing))
        if not (self._net.anchors and self._net.size):
            return
        sizes = np.concatenate(train.labels or [NO_BOXES])[:, 2:4] * np.array(self._net.size)
        anchors = np.array(sorted(self._net.anchors, key=np.prod)) * self._net.size
        fits, best = match_anchors(sizes, anchors)
        percentiles = np.percentile(sizes, (5, 50, 95), axis=0)
        counts = np.bincount(best, minlength=len(anchors))
        self.box_sizes = BoxSizes(percentiles, anchors, counts, float(fits.mean()))
        idle = np.reshape(self._net.idle_anchors, (-1, 2))
        untrained = match_anchors(sizes, np.vstack([anchors, idle]))[1] >= len(anchors)
        for share, flaw in (
            (untrained.mean(), "fit an anchor best that is in no mask=, and may not be trained on"),
            ((fits < _POOR_FIT).mean(), "fit no anchor well; see `dusknet detector calc_anchors`"),
            ((sizes.min(1) < _TINY_PIXELS).mean(), f"are under {_TINY_PIXELS} pixels in the input"),
        ):
            if share > _NOTABLE_SHARE:
                log.warning(add_location(f"{share:.0%} of its boxes {flaw}", listing))

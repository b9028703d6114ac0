"""Giving each image of a project a Darknet label file, without replacing any of the user's."""

import os
import shutil
from collections import Counter
from functools import cache
from pathlib import Path
from zlib import crc32

from dusknet.formats.labels import find_label_path, format_labels
from dusknet.formats.writing import keep_copy, report_write_errors
from dusknet.project.dataset import Dataset
from dusknet.project.manifest import ConvertedFile, Manifest

DECIMALS = 6


class LabelExporter:
    """Writes the label files that Darknet would not find, and records them in the manifest.

    A file goes where Darknet looks for it. If that path is taken, is shared by two images or is
    outside the project, the file goes to NAME_converted, beside a link to the image.
    """

    def __init__(self, dataset: Dataset, manifest: Manifest) -> None:
        self._dataset, self._manifest = dataset, manifest
        self._places = {image: find_label_path(image) for image in dataset.train + dataset.valid}
        self._users = Counter(self._places.values())
        root = manifest.paths.data.parent.resolve()
        self._is_inside = cache(lambda folder: folder.resolve().is_relative_to(root))
        self.written: list[Path] = []

    def export(self, image: Path) -> Path:
        """Return the path under which to list the image: its own, or that of a link."""
        place, origin = self._places[image], self._dataset.origins.get(image)
        earlier = self._manifest.labels.get(image)
        is_ours = earlier is not None and earlier.path == place
        is_shared = self._users[place] > 1
        if origin and origin.is_darknet and origin.source == place:
            return image
        is_taken = os.path.lexists(place) and not is_ours
        if not (origin or earlier or is_taken or is_shared):  # It is a background image.
            return image

        data = format_labels(self._dataset.labels[image], DECIMALS).encode()
        listed = image
        if is_taken and not is_shared and _holds(place, data):  # Another project converted it.
            return image
        if is_taken or is_shared or place.is_symlink() or not self._is_inside(place.parent):
            listed = self._link(image, is_shared)
            place = listed.with_suffix(".txt")
        is_edited = origin is not None and origin.source == place
        if not (_holds(place, data) or (origin and is_edited and origin.is_darknet)):
            # Flushing each file to the disk would take minutes for a large set. The manifest is
            # written last, so an interrupted conversion is done again.
            with report_write_errors(place):
                if is_edited:
                    keep_copy(place, place.with_suffix(".txt.bak"))
                place.write_bytes(data)
            self.written.append(place)
        if not is_edited:
            source, fingerprint = (origin.source, origin.fingerprint) if origin else (place, 0)
            self._manifest.labels[image] = ConvertedFile(place, crc32(data), source, fingerprint)
        return listed

    def _link(self, image: Path, is_shared: bool) -> Path:
        link = self._manifest.paths.links / self._manifest.shorten(image)
        if is_shared:  # dog.png and dog.jpg get the label files dog_png.txt and dog_jpg.txt.
            link = link.with_stem(f"{image.stem}_{image.suffix[1:]}")
        with report_write_errors(link):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            try:
                link.symlink_to(os.path.relpath(image, link.parent))
            except OSError:  # Windows lets only some users make links, and FAT has none.
                shutil.copyfile(image, link)
        return link


def _holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data

"""The files that `predict` writes as it goes: JSON, CSV, pictures and a labelled data set."""

import csv
import json
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import ExitStack
from io import BytesIO, StringIO
from itertools import count
from pathlib import Path
from typing import Any, Self

from PIL import Image

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.images import SIGNATURE, Pixels, has_signature, write_image
from dusknet.formats.labels import Truth, find_label_path, write_labels
from dusknet.formats.lists import is_image_name, list_files
from dusknet.formats.overwrite import DistinctPaths, check_replaceable, check_replaceable_by_json
from dusknet.formats.reading import read_bytes, read_lines
from dusknet.formats.results import make_file_name
from dusknet.formats.sources import LABEL_SUFFIXES, is_free_for_output, mark_as_output
from dusknet.formats.writing import (
    keep_copy,
    make_folder,
    report_write_errors,
    write_atomically,
    write_text,
)
from dusknet.log import log

Record = dict[str, Any]
"""The result of one photo or frame, from `to_dict`."""

_JSON_VERSION = 1
_CSV_COLUMNS = "source", "frame", "time", "name", "class_id", "confidence"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NAMES_FILE = "classes.txt"
# A label file with one of these stems would be taken for the class names or a list of images.
_RESERVED_STEMS = "classes", "labels", "train", "val", "valid", "test"
_FRAME_QUALITY = 95
_LONGEST_STEM = 200


class RecordFile(ABC):
    """A file that is written record by record. The records so far survive an error or Ctrl-C."""

    def __init__(self, path: StrPath, start: str) -> None:
        self._path, self._start, self._records = path, start, 0

    def __enter__(self) -> Self:
        with report_write_errors(self._path):
            Path(self._path).parent.mkdir(parents=True, exist_ok=True)
        self._stack = ExitStack()
        self._file = self._stack.enter_context(write_atomically(self._path))
        self._write(self._start)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error and not self._records:
            # Discard the draft, and leave any earlier file. `error` itself is not about this file.
            self._stack.__exit__(DusknetError, DusknetError("stopped"), None)
            return
        with self._stack:
            self._write(self._format_end(complete=error is None))

    def add(self, record: Record) -> None:
        self._write(self._format(record))
        self._records += 1

    def _write(self, text: str) -> None:
        try:
            self._file.write(text.encode(errors="backslashreplace"))
        except OSError:
            self._records = 0
            with self._stack:  # Delete the temporary file, which ends in the middle of a record.
                raise

    @abstractmethod
    def _format(self, record: Record) -> str: ...

    def _format_end(self, complete: bool) -> str:
        return ""


class JsonRecords(RecordFile):
    def __init__(self, path: StrPath) -> None:
        check_replaceable_by_json(path)
        super().__init__(path, f'{{"version": {_JSON_VERSION}, "frames": [')
        self._encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode

    def _format(self, record: Record) -> str:
        return (",\n" if self._records else "\n") + self._encode(record)

    def _format_end(self, complete: bool) -> str:
        return f'\n], "complete": {json.dumps(complete)}}}\n'


class CsvRecords(RecordFile):
    """A table with a row for each detection or class."""

    def __init__(self, path: StrPath, has_boxes: bool, has_tracks: bool) -> None:
        check_replaceable(path)
        if Path(path).suffix.lower() != ".csv" and os.path.isfile(path):  # noqa: PTH113
            with report_write_errors(path), Path(path).open("rb") as file:
                if file.read(len("source,")) not in (b"", b"source,"):
                    raise DusknetError("is not CSV, and would be lost; name another output", path)
        box = ("left", "top", "right", "bottom") if has_boxes else ()
        super().__init__(path, _format_rows([[*_CSV_COLUMNS, *box, *["track_id"] * has_tracks]]))

    def _format(self, record: Record) -> str:
        where = _escape_formula(record["source"]), record["frame"], record["time"]
        rows = []
        for each in record.get("detections") or record.get("classes", ()):
            row = [*where, _escape_formula(each["name"]), each["class_id"], each["confidence"]]
            track = [each["track_id"]] if "track_id" in each else []
            rows.append(row + each.get("box", []) + track)
        return _format_rows(rows)


class LabelledSet:
    """A folder of images with predicted labels, in a layout that `dusknet train` reads.

    The user may have corrected what an earlier run put there, so no file is ever replaced.
    """

    def __init__(self, folder: Path, names: list[str], has_boxes: bool) -> None:
        self._folder, self._names, self._has_boxes = folder, names, has_boxes
        is_free = is_free_for_output(folder)
        make_folder(folder)
        if is_free:
            mark_as_output(folder)
        self._earlier: dict[tuple[str, int], list[Path]] = defaultdict(list)
        for path in list_files(folder):
            if is_image_name(path.name) and path.is_file():
                self._earlier[path.stem.casefold(), path.stat().st_size].append(path)
        self._earlier_stems = {stem for stem, _ in self._earlier}
        self._stems, class_folders = DistinctPaths(), DistinctPaths()
        for stem in _RESERVED_STEMS:
            self.choose_stem(f"{stem}.txt")
        self._class_folders = [
            class_folders.take(folder / (make_file_name(name).strip(". ") or str(class_id)))
            for class_id, name in enumerate(names)
        ]
        self.kept = 0
        """The number of images that the folder held already, with their labels."""
        if has_boxes:
            self._write_names()

    def choose_stem(self, relative: str) -> str:
        """Return the stem for a source's files. Labelling tools want no subfolders."""
        stem = "_".join(Path(relative).with_suffix("").parts).lstrip(".")[-_LONGEST_STEM:]
        return self._stems.take(Path(f"{stem}.txt")).stem

    def add(self, stem: str, image: Path | Pixels, label: Truth | int) -> None:
        """Add a copy of a photo file, or a frame's pixels. `label` is boxes, or a class id."""
        if isinstance(image, Path):
            # Training finds images by their suffix, and decodes them by their contents.
            data, suffix = read_bytes(image), image.suffix if is_image_name(image.name) else ".jpg"
        else:
            Image.fromarray(image).save(encoded := BytesIO(), "JPEG", quality=_FRAME_QUALITY)
            data, suffix = encoded.getvalue(), ".jpg"
        folder = self._class_folders[label] if isinstance(label, int) else self._folder
        own_stem = image.stem if isinstance(image, Path) else stem
        path = self._find_copy(own_stem, data) or self._place(folder, stem, suffix, data)
        if not path.exists():
            with report_write_errors(path):
                folder.mkdir(exist_ok=True)
            with write_atomically(path) as file:
                file.write(data)
        elif isinstance(label, int) or _is_labelled(path):
            self.kept += 1
            return
        if not isinstance(label, int):
            write_labels(path.with_suffix(".txt"), label, decimals=6)

    def _place(self, folder: Path, stem: str, suffix: str, data: bytes) -> Path:
        """Return the image's earlier copy, or else a free path for it."""
        for number in count(1):
            name = stem if number == 1 else f"{stem}_{number}"
            if copy := self._find_copy(name, data):
                return copy
            path, label = folder / f"{name}{suffix}", folder / f"{name}.txt"
            if not (name.casefold() in self._earlier_stems or path.exists() or label.exists()):
                break
        return path

    def _find_copy(self, stem: str, data: bytes) -> Path | None:
        alike = self._earlier.get((stem.casefold(), len(data)), ())
        return next((path for path in alike if read_bytes(path) == data), None)

    def _write_names(self) -> None:
        path = self._folder / _NAMES_FILE
        if not path.exists():
            write_text(path, "".join(f"{name}\n" for name in self._names))
        # The user may have added classes at the end.
        elif [line.text for line in read_lines(path)][: len(self._names)] != self._names:
            raise DusknetError("names other classes than the model's; choose another folder", path)


def write_picture(path: Path, picture: Image.Image, keep_others: bool = True) -> None:
    """Write a picture with dusknet's signature. First back up a file there that lacks it."""
    if keep_others and path.exists() and not has_signature(path):  # It may be a user's photo.
        keep_backup(path)
    picture.info["comment"] = SIGNATURE
    write_image(path, picture)


def keep_backup(path: Path) -> None:
    check_replaceable(path)
    with report_write_errors(path):
        log.info(f"{path} is kept as {keep_copy(path, path.with_name(f'{path.name}.bak'))}")


def _is_labelled(image: Path) -> bool:
    """Other formats count too, because training would prefer a newer file of predictions."""
    beside = (image.with_suffix(suffix) for suffix in LABEL_SUFFIXES)
    return any(path.exists() for path in (find_label_path(image), *beside))


def _format_rows(rows: list[list[Any]]) -> str:
    csv.writer(text := StringIO()).writerows(rows)
    return text.getvalue()


def _escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text

"""Reading a user's data set from a folder, a .data file or a data.yaml, without changing it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dusknet.data.datasets import classify_entries, read_difficult, read_image_labels
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.annotations import read_coco, read_voc
from dusknet.formats.datafile import DataFile
from dusknet.formats.labels import Truth, find_label_path
from dusknet.formats.lists import (
    Entry,
    list_files,
    list_images,
    read_entries,
    read_image_entries,
    read_names,
)
from dusknet.formats.reading import find_path
from dusknet.log import WarningCounter, log, replace_controls, silence_log
from dusknet.project import layout
from dusknet.project.import_labels import (
    YAML_SUFFIXES,
    find_class_names,
    import_boxes,
    parse_split_name,
    read_class_names,
    read_yaml,
)

Task = Literal["detector", "classifier"]
_Lists = dict[str, list[Entry]]
"""The images of each split that a data set has: "train", "val" or "test"."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task
    names: list[str]
    train: list[Path]
    valid: list[Path]
    """The images that the user set aside for validation, or else for testing. It may be empty."""
    labels: dict[Path, Truth] = field(default_factory=dict)
    """For a detector, each image's boxes."""
    ignored: dict[Path, Truth] = field(default_factory=dict)
    """The boxes that a score ignores: COCO's crowds and VOC's difficult objects."""
    classes: dict[Path, int] = field(default_factory=dict)
    """For a classifier, each image's class."""


def read_dataset(
    source: StrPath,
    task: Task | None = None,
    default_names: Sequence[str] = (),
    *,
    valid_only: bool = False,
) -> Dataset:
    """Read the image paths, labels, class names and split of a data set.

    Args:
        task: Whether to read boxes or classes. By default, boxes are read if there are any.
        default_names: The class names to assume if the data set has none.
        valid_only: Leave `train` empty if there are validation images. A training list that a
            .data or YAML file names is then not opened.
    """
    path = Path(source)
    if path.is_dir():
        return _read_folder(path, task, list(default_names), valid_only)
    if path.suffix.lower() in YAML_SUFFIXES:
        names = read_class_names(path)
        return _read_listed(path, _read_yaml_lists(path, valid_only), task, names)
    if path.suffix.lower() == ".data":
        return _read_data_file(DataFile(path), task, list(default_names), valid_only)
    cause = "is not a folder, a .data file or a YAML file" if path.exists() else "does not exist"
    raise DusknetError(cause, path)


def _read_folder(
    folder: Path, task: Task | None, default_names: list[str], valid_only: bool
) -> Dataset:
    files, images = list_files(folder), layout.list_photos(folder)
    labels, ignored, classes = {}, {}, {}
    task = task or ("detector" if _has_boxes(images, files) else "classifier")
    if task == "detector":
        if not _has_boxes(images, files):
            raise DusknetError("holds no boxes in Darknet's, COCO's or VOC's format", folder)
        imported = import_boxes(folder, files, images, find_class_names(files), default_names)
        names, labels, ignored = imported.names, imported.labels, imported.ignored
        splits = layout.find_box_splits(folder, files, imported)
        usable = {image for image, boxes in labels.items() if len(boxes)}
    else:
        names = layout.find_folder_classes(folder, images, [], default_names)
        classes = _find_classes(_make_entries(images, folder), names, folder)
        splits = layout.find_class_splits(folder, list(classes), names)
        usable = set(classes)
    listed = _read_split_lists(folder, files, images)
    train, val, test = layout.group_by_split(
        {image: listed.get(image, split) for image, split in splits.items()}
    )
    valid = next((each for each in (val, test) if usable.intersection(each)), [])
    return Dataset(
        task=task,
        names=[*map(replace_controls, names)],
        train=[] if valid and valid_only else train,
        valid=valid,
        labels=labels,
        ignored=ignored,
        classes=classes,
    )


def _read_split_lists(folder: Path, files: list[Path], images: list[Path]) -> dict[Path, str]:
    """Return the split of each image that a list such as valid.txt or pets_train.txt names."""
    label_files = {image.with_suffix(".txt") for image in images if image.parent == folder}
    listings: dict[str | None, Path] = {}
    for path in files:
        if path.parent == folder and path.suffix == ".txt" and path not in label_files:
            listings.setdefault(parse_split_name(re.split(r"[\W_]", path.stem)[-1]), path)
    by_path = {image.relative_to(folder).parts: image for image in images}
    splits = {}
    for split in filter(listings.__contains__, ("train", "test", "val")):
        for entry in read_entries(listings[split]):
            # A list may have been written for another working directory, or on another machine.
            parts = Path(entry.written.replace("\\", "/")).parts
            endings = (parts[start:] for start in range(len(parts)))
            if image := next(filter(None, map(by_path.get, endings)), None):
                splits[image] = split
    return splits


def _read_data_file(
    data: DataFile, task: Task | None, default_names: list[str], valid_only: bool
) -> Dataset:
    options, path = data.options, data.section.path
    if options.names or options.labels or not default_names:
        keys = ("names", "labels") if task == "detector" else ("labels", "names")
        names = read_class_names(data.find_file(*keys))
    else:
        names = default_names
        log.warning(add_location("has no `names =` line, so the model's names are assumed", path))
    lists = {"val": read_image_entries(data.find_file("valid"))} if options.valid else {}
    if not (lists and valid_only):
        lists["train"] = read_image_entries(data.find_file("train"))
    dataset = _read_listed(path, lists, task, names)
    if options.difficult and dataset.task == "detector":
        scored = dataset.valid or dataset.train
        dataset.ignored.update(zip(scored, read_difficult(data, scored, len(names)), strict=True))
    if dataset.task == "classifier" and options.names and dataset.names != default_names:
        # As for ImageNet, `labels` may be the words in the paths, and `names` the words to show.
        return replace(dataset, names=read_names(data.find_file("names"), len(names)))
    return dataset


def _read_yaml_lists(path: Path, valid_only: bool) -> _Lists:
    document = read_yaml(path)
    valid_key = next((key for key in ("val", "valid", "test") if document.get(key)), None)
    lists = {"val": [*_read_yaml_entries(document, valid_key, path)]} if valid_key else {}
    if not (lists and valid_only):
        lists["train"] = [*_read_yaml_entries(document, "train", path)]
    return lists


def _read_yaml_entries(document: Mapping[str, object], key: str, path: Path) -> Iterator[Entry]:
    """Yield the images of the folders or lists that a key of a data.yaml names."""
    value, root = document.get(key), str(document.get("path", ""))
    for written in value if isinstance(value, list) else [value]:
        if not (written and isinstance(written, str)):
            raise DusknetError(f"needs `{key}:` with a folder or a list of images", path)
        # `path:` often names a folder on another machine, and Roboflow writes ../valid/images for
        # a folder that is beside the YAML file.
        spellings = Path(root, written), Path(written.removeprefix("../")), Path(written)
        places = [path.parent / each for each in spellings] + [find_path(str(spellings[0]), path)]
        if not (found := next(filter(Path.exists, places), None)):
            raise DusknetError(f"{key}: {written}: no such file or folder", path)
        if found.is_dir():
            yield from _make_entries(list_images(found), found)
        else:
            yield from read_image_entries(found)


def _read_listed(source: Path, lists: _Lists, task: Task | None, names: list[str]) -> Dataset:
    """Read the labels of the images that a .data or YAML file lists."""
    images = dict.fromkeys(entry.image for entries in lists.values() for entry in entries)
    labels: dict[Path, Truth] = {}
    classes: dict[Path, int] = {}
    task = task or ("detector" if _has_boxes(list(images), []) else "classifier")
    if task == "detector":
        with WarningCounter() as warnings:
            labels = {image: read_image_labels(image, len(names), warnings) for image in images}
    else:
        for entries in lists.values():
            classes |= _find_classes(entries, names, source)
    train, valid = (
        [entry.image for entry in lists.get(split, []) if entry.image in (labels or classes)]
        for split in ("train", "val")
    )
    names = [*map(replace_controls, names)]
    return Dataset(task=task, names=names, train=train, valid=valid, labels=labels, classes=classes)


def _make_entries(images: list[Path], folder: Path) -> list[Entry]:
    return [Entry(0, image.relative_to(folder).as_posix(), image) for image in images]


def _find_classes(entries: list[Entry], names: list[str], source: Path) -> dict[Path, int]:
    # The entries are not lines of `source`, so messages must not give a line number.
    found = classify_entries([entry._replace(line=0) for entry in entries], names, source)
    return dict(zip(found.images, found.classes.tolist(), strict=True))


def _has_boxes(images: list[Path], files: list[Path]) -> bool:
    """Whether any image has a Darknet label file, or any file has COCO's or VOC's format."""
    if any(find_label_path(image).exists() for image in images):
        return True
    for path in files:
        with silence_log(), suppress(DusknetError):
            if path.suffix.lower() == ".json" and read_coco(path, WarningCounter())[0]:
                return True
            if path.suffix.lower() == ".xml" and read_voc(path):
                return True
    return False

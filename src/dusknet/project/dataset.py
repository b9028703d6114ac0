"""Reading a user's data set from a folder, a .data file or a data.yaml, without changing it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from dusknet.data.datasets import NO_BOXES, classify_entries, read_difficult
from dusknet.errors import DusknetError, StrPath, add_location
from dusknet.formats.data_yaml import YAML_SUFFIXES, DataYaml
from dusknet.formats.datafile import DataFile
from dusknet.formats.labels import Truth, find_label_path
from dusknet.formats.lists import Entry, read_image_entries, read_names
from dusknet.log import log
from dusknet.project import layout, manifest
from dusknet.project.class_names import (
    KnownNames,
    find_names_files,
    make_placeholder_names,
    read_class_names,
)
from dusknet.project.import_labels.importer import ImportedLabels, Origin, import_boxes
from dusknet.project.import_labels.label_files import NoLabels
from dusknet.project.import_labels.match import ImageIndex
from dusknet.project.layout import FolderContents
from dusknet.project.manifest import Manifest
from dusknet.project.split import identify_photos, split_images
from dusknet.project.user_split import SPLITS, assign_splits, find_user_split, list_images_below

Task = Literal["detector", "classifier"]
_Lists = dict[str, list[Entry]]
"""The images of each split that a data set has: "train", "val" or "test"."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task
    names: list[str]
    train: list[Path] = field(default_factory=list)
    valid: list[Path] = field(default_factory=list)
    """The images that are set aside for validation. It may be empty; see `split.hold_out`."""
    test: list[Path] = field(default_factory=list)
    """The images that the user set aside for testing, which are neither trained on nor scored."""
    labels: dict[Path, Truth] = field(default_factory=dict)
    """For a detector, each image's boxes."""
    ignored: dict[Path, Truth] = field(default_factory=dict)
    """The boxes that a score ignores: COCO's crowds and VOC's difficult objects."""
    difficult: dict[Path, Truth] = field(default_factory=dict)
    origins: dict[Path, Origin] = field(default_factory=dict)
    """The label file of each image that has one."""
    classes: dict[Path, int] = field(default_factory=dict)
    """For a classifier, each image's class."""

    @property
    def is_split(self) -> bool:
        return bool(self.valid) and any(map(self.get_classes, self.train))

    def get_classes(self, image: Path) -> set[int]:
        if self.task == "classifier":
            return {self.classes[image]}
        return set(map(int, self.labels[image][:, 4].tolist()))


def read_dataset(
    source: StrPath,
    task: Task | None = None,
    default_names: Sequence[str] = (),
    *,
    valid_only: bool = False,
    earlier_names: Sequence[str] = (),
) -> Dataset:
    """Read the image paths, labels, class names and split of a data set.

    Args:
        task: Whether to read boxes or classes. By default, boxes are read if there are any.
        default_names: The class names to assume if the data set has none.
        valid_only: Leave `train` empty if there are validation images. A training list that a
            .data or YAML file names is then not opened.
        earlier_names: The classes of an earlier run on this data set. They keep their numbers,
            unless a file of names gives them others.
    """
    path, known = Path(source), KnownNames(earlier=earlier_names, assumed=default_names)
    if path.is_dir():
        contents = layout.scan_folder(path)
        project = find_project(contents)
        dataset = read_folder(contents, task, find_names(contents, project, known), project)
    elif path.suffix.lower() in YAML_SUFFIXES:
        dataset = _read_yaml_file(DataYaml(path), task, known, valid_only)
    elif path.suffix.lower() == ".data":
        dataset = _read_data_file(DataFile(path), task, known, valid_only)
    elif path.exists():
        raise DusknetError("is not a folder, a .data file or a YAML file", path)
    else:
        raise DusknetError("does not exist", path)
    return replace(dataset, train=[]) if valid_only and dataset.valid else dataset


def find_project(contents: FolderContents, name: str | None = None) -> Manifest | None:
    """Return the folder's project of this name, or failing that its first."""
    own = [each for each in contents.manifests if each.paths.data.parent == contents.folder]
    return min(own, key=lambda each: each.paths.data.stem != name, default=None)


def find_names(contents: FolderContents, project: Manifest | None, known: KnownNames) -> KnownNames:
    """Add to `known` the class names from the folder's files and from its project."""
    if project is None:
        return replace(known, by_file=known.by_file or find_names_files(contents.files))
    names, renames = project.read_names()
    known = replace(known, earlier=names, renames=renames)
    if known.by_file:  # Rename each class towards the spelling that the given names have.
        (given,) = known.by_file.values()
        pairs = ((new, old) if old in given else (old, new) for old, new in renames.items())
        return replace(known, renames=dict(pairs))
    if project.names_are_chosen:
        return replace(known, by_file={project.paths.names: names}, is_complete=True)
    by_file = {
        path: [renames.get(name, name) for name in each]
        for path, each in find_names_files(contents.files).items()
    }
    if not by_file and names != make_placeholder_names(len(names)):
        by_file = {project.paths.names: names}
    return replace(known, by_file=by_file)


def read_folder(
    contents: FolderContents,
    task: Task | None,
    known: KnownNames,
    project: Manifest | None,
    seed: int = 0,
) -> Dataset:
    """Read a folder. If `new` has made a project in it, that project's lists are followed."""
    index = ImageIndex(contents.images)
    listed = project.read_lists() if project else {}
    added = listed.keys() - project.splits.keys() if project else set()

    def read_boxes() -> Dataset:
        imported = import_boxes(contents, index, known)
        split = find_user_split(contents, index, imported.origins)
        dataset = _add_backgrounds(imported, contents.images, split.listed | added)
        return _apply_split(dataset, split.splits)

    def read_classes() -> Dataset:
        dataset = _read_class_folders(contents, known)
        return _apply_split(dataset, find_user_split(contents, index, {}, dataset.names).splits)

    dataset = _read_for_task(task, read_boxes, read_classes)
    return _follow_project(dataset, project, listed, seed) if project else dataset


def _read_for_task(
    task: Task | None, read_boxes: Callable[[], Dataset], read_classes: Callable[[], Dataset]
) -> Dataset:
    """Read what `task` needs. Without a task, read the boxes if there are any, or else classes."""
    if task:
        return read_boxes() if task == "detector" else read_classes()
    try:
        return read_boxes()
    except NoLabels as no_labels:
        try:
            dataset = read_classes()
        except DusknetError as error:
            raise DusknetError(f"{no_labels}\nNor can it be read as classes. {error}") from None
        if no_labels.has_sidecars:
            log.warning(f"{no_labels}\nSo it is read as a classifier's data")
        return dataset


def _add_backgrounds(imported: ImportedLabels, images: list[Path], listed: set[Path]) -> Dataset:
    labelled = {image: each.format.lists_backgrounds for image, each in imported.origins.items()}
    unlabelled = [each for each in images if each not in labelled and each not in imported.unusable]
    backgrounds = layout.find_backgrounds(unlabelled, labelled, listed)
    labels = imported.labels | dict.fromkeys(backgrounds, NO_BOXES)
    return Dataset(
        task="detector",
        names=imported.names,
        labels={image: labels[image] for image in images if image in labels},
        ignored=imported.ignored,
        difficult=imported.difficult,
        origins=imported.origins,
    )


def _read_class_folders(contents: FolderContents, known: KnownNames) -> Dataset:
    folder, images = contents.folder, layout.list_class_images(contents)
    if known.is_complete:
        names = next(iter(known.by_file.values()))
    else:
        names = layout.find_folder_classes(folder, images, known.earlier, known.assumed)
    layout.check_paths_name_classes(folder, images, names)
    classes = _find_classes(_make_entries(images, folder), names, folder)
    return Dataset(task="classifier", names=names, classes=classes)


def _apply_split(dataset: Dataset, splits: Mapping[Path, str]) -> Dataset:
    """Fill `train`, `valid` and `test`. An image without a split is for training."""
    images: dict[str, list[Path]] = {name: [] for name in (*SPLITS, "unlisted")}
    everything = [*(dataset.labels or dataset.classes)]
    originals = _find_originals(everything, splits)
    for image in everything:
        if image not in originals:
            images[splits.get(image, "train")].append(image)
    train, valid, test = images["train"], images["val"], images["test"]
    if train and not any(map(dataset.get_classes, valid)):
        valid = []
    if not train and set(splits.values()) == {"test"}:  # The user gave a folder of test images.
        train, test = test, []
    if test:
        log.info(f"Left out {len(test)} test images, such as {test[0]}")
    if originals:
        cause = f"Left out {len(originals)} images that have a copy in a split"
        log.info(f"{cause}, such as {min(originals)}")
    if unlisted := images["unlisted"]:
        cause = f"Left out {len(unlisted)} images that are in no split, such as {unlisted[0]}"
        log.warning(f"{cause}. To use them, add them to the training list or folder")
    return replace(dataset, train=train, valid=valid, test=test)


def _find_originals(images: list[Path], splits: Mapping[Path, str]) -> set[Path]:
    """Return the images outside the splits that were copied into one.

    Scripts that split a set leave the originals in place. Training on those would leak the
    validation and test images.
    """
    outside = [image for image in images if image not in splits]
    if not outside or {"val", "test"}.isdisjoint(splits.values()):
        return set()
    keys = identify_photos(images)
    copied = {key for image, key in keys.items() if splits.get(image) in SPLITS}
    return {image for image in outside if keys[image] in copied}


def _follow_project(
    dataset: Dataset, project: Manifest, listed: Mapping[Path, str], seed: int
) -> Dataset:
    """Keep each image on the side where the project had it, and keep the edits of its lists."""
    if not dataset.is_split:
        dataset = split_images(dataset, project.splits | dict(listed), seed)
    sides = dict.fromkeys(dataset.train, "train") | dict.fromkeys(dataset.valid, "val")
    for image in dataset.labels or dataset.classes:
        if listed.get(image) != project.splits.get(image):
            sides[image] = listed.get(image, "removed")
    train, valid = (sorted(n for n in sides if sides[n] == side) for side in ("train", "val"))
    return replace(dataset, train=train, valid=valid)


def _read_data_file(
    data: DataFile, task: Task | None, known: KnownNames, valid_only: bool
) -> Dataset:
    options, path = data.options, data.section.path
    if options.names or options.labels or not known.assumed:
        keys = ("names", "labels") if task == "detector" else ("labels", "names")
        names = read_class_names(names_file := data.find_file(*keys))
    else:
        names, names_file = list(known.assumed), path
        log.warning(add_location("has no `names =` line, so the model's names are assumed", path))
    lists = {"val": read_image_entries(data.find_file("valid"))} if options.valid else {}
    if not (lists and valid_only):
        lists["train"] = read_image_entries(data.find_file("train"))
    known = replace(known, by_file={names_file: names}, is_complete=True)
    dataset = _read_listed(path, lists, task, known)
    if options.difficult and dataset.task == "detector":
        scored = [entry.image for entry in lists.get("val") or lists["train"]]
        difficult = dict(zip(scored, read_difficult(data, scored, len(names)), strict=True))
        dataset = replace(dataset, ignored=difficult | dataset.ignored)
    if dataset.task == "classifier" and options.names and names != list(known.assumed):
        # As for ImageNet, `labels` may be the words in the paths, and `names` the words to show.
        return replace(dataset, names=read_names(data.find_file("names"), len(names)))
    return dataset


def _read_yaml_file(
    document: DataYaml, task: Task | None, known: KnownNames, valid_only: bool
) -> Dataset:
    path = document.path
    known = replace(known, by_file={path: read_class_names(path)})
    lists = {"val": [*read_yaml_entries(document, "val")]}
    if not (lists["val"] and valid_only):
        lists["train"] = [*read_yaml_entries(document, "train")]
        if not lists["train"]:
            raise DusknetError("needs `train:` with a folder or a list of images", path)
        with suppress(DusknetError):  # Roboflow names a test folder even if it exports none.
            lists["test"] = [*read_yaml_entries(document, "test")]
    return _read_listed(path, lists, task, known)


def read_yaml_entries(document: DataYaml, split: str) -> Iterator[Entry]:
    for place in document.find_split(split):
        if place.is_dir():
            yield from _make_entries(layout.scan_folder(place).images, place)
        else:
            yield from read_image_entries(place)


def _read_listed(source: Path, lists: _Lists, task: Task | None, known: KnownNames) -> Dataset:
    """Read the labels of the images that a .data or YAML file lists."""
    listed = {split: {entry.image for entry in lists.get(split, [])} for split in SPLITS}
    images = list(dict.fromkeys(entry.image for entries in lists.values() for entry in entries))

    def read_boxes() -> Dataset:
        return _add_backgrounds(_import_listed(source, images, known), images, set(images))

    def read_classes() -> Dataset:
        (names,) = known.by_file.values()
        classes: dict[Path, int] = {}
        for entries in filter(None, lists.values()):
            classes |= _find_classes(entries, names, source)
        classes = {image: classes[image] for image in images if image in classes}
        return Dataset(task="classifier", names=names, classes=classes)

    return _apply_split(_read_for_task(task, read_boxes, read_classes), assign_splits(listed))


def _import_listed(source: Path, images: list[Path], known: KnownNames) -> ImportedLabels:
    """Read the Darknet label files of `images`, or failing that the labels beside a data.yaml.

    In the folder of a project, always read all labels, since a converted file may be out of date.
    """
    folder = source.parent
    if not any(folder.glob(f"?*{manifest.SUFFIX}")):
        try:
            contents = FolderContents(source, images, _list_label_files(images), [])
            return import_boxes(contents, ImageIndex(images), known)
        except NoLabels:
            if not (source.suffix.lower() in YAML_SUFFIXES and list_images_below(folder, images)):
                raise
    contents = layout.scan_folder(folder)
    # The list and the folder may reach one image by different paths.
    found = {os.path.realpath(image): image for image in contents.images}
    spellings = {image: found.get(os.path.realpath(image)) for image in images}
    outside = [image for image in images if not spellings[image]]
    files = contents.files + _list_label_files(outside)
    contents = replace(contents, images=contents.images + outside, files=files)
    known = find_names(contents, find_project(contents, source.stem), known)
    imported = import_boxes(contents, ImageIndex(contents.images), known)
    return imported.select({image: spellings[image] or image for image in images})


def _list_label_files(images: list[Path]) -> list[Path]:
    return [*filter(Path.exists, dict.fromkeys(map(find_label_path, images)))]


def _make_entries(images: list[Path], folder: Path) -> list[Entry]:
    return [Entry(0, image.relative_to(folder).as_posix(), image) for image in images]


def _find_classes(entries: list[Entry], names: list[str], source: Path) -> dict[Path, int]:
    # The entries are not lines of `source`, so messages must not give a line number.
    found = classify_entries([entry._replace(line=0) for entry in entries], names, source)
    return dict(zip(found.images, found.classes.tolist(), strict=True))
